"""The most that a request's grammar may hold."""

MAX_GRAMMAR_BYTES = 2 * 2**20  # that we write
MAX_GRAMMAR_SECONDS = 5  # of the processor, to write it
MAX_TRIAL_SECONDS = 2  # of the processor, to try one of its parts, or to check an answer
MAX_TEXT_BYTES = 256 * 2**10  # of a client's choices, regular expression or grammar
# Rules and groups, in a client's grammar. llguidance recurses, and a stack overflow ends the process.
MAX_RULES = 1000
MAX_LEVELS = 100  # of arrays and objects in a schema, for the same reason
MAX_PROPERTIES = 1000  # of an object, or `prefixItems` of an array. The parser tracks each at every comma
STATE_BITS = 64  # that a rule can carry, such as one for each key that has been written

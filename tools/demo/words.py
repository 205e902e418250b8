"""The words that the toy knows. Each is one token."""


def listed(text: str) -> list[str]:
    return text.split()


FRUITS = listed("""
    apple apricot banana cherry coconut date fig grape kiwi lemon lime mango melon orange papaya peach pear
    pineapple plum strawberry watermelon
""")
ANIMALS = listed("""
    ant bear bee bird camel cat chicken cow deer dog duck eagle elephant fish fox frog giraffe goat horse lion
    monkey mouse owl pig rabbit sheep snake tiger turtle whale wolf zebra
""")
COLORS = listed("black blue brown gray green pink purple red violet white yellow")
SORTABLE = sorted(FRUITS + ANIMALS + COLORS)

THINGS = listed("""
    ball bed boat book box bread car chair door garden hill house mat milk moon night park rain river road sea
    sky sun table tea town tree water window world
""")
QUALITIES = listed("big small old new quick slow lazy happy little good hot cold")
VERBS = listed("sat ran ate saw sees likes eats jumps sleeps runs found chased is was has")
PLACINGS = listed("on in over under near at by to with from")
COUNTING = listed("one two three four five six seven eight nine ten")
CITIES = listed(
    "Amsterdam Berlin Boston Cairo Chicago Lima London Madrid Oslo Paris Rome Seattle Sydney Tokyo"
)

FILLER = listed("""
    a about all an and answer any are as assistant be brief but can capital code could day do does explain file
    for french function give have hello help helpful hey hi how i if it joke know like make many me more my no
    not of or please poem python say should so story tell test thank thanks that the there they this time today
    translate use we what when where which who why will would write yes you your
""")
NAME_PARTS = listed(
    "get fetch find look lookup search check read run current weather forecast info data tool up"
)
KEYS = listed("city location place query name input text")
REPORT_WORDS = listed(
    "sunny cloudy rainy windy snow clear temperature temp condition degrees celsius unit result"
)

PLAIN = sorted({*SORTABLE, *THINGS, *QUALITIES, *VERBS, *PLACINGS, *COUNTING, "hello", "the", "a", "and"})
"""What the toy is asked to reverse and to replace."""

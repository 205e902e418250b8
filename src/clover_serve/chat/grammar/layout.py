"""The text that lays a reply out, on which its grammar and its parser must agree."""

ANSWER_GAP = "\n\n"  # between `</think>` and the answer

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
# Under a grammar, a value ends at the first of these and nowhere else.
VALUE_ENDS = (f"{END_PARAMETER}\n{PARAMETER}", f"{END_PARAMETER}\n{END_FUNCTION}")

CUSTOM_INPUT = "input"  # the one parameter of a custom tool
INPUT_CLOSING = f"\n{END_PARAMETER}\n{END_FUNCTION}\n"  # between that parameter's value and `</tool_call>`

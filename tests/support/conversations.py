"""One table of conversations, in the form that transformers' `apply_chat_template` takes."""

from support.chats import turn

CITY = {"type": "string", "description": "Its name."}
PLACE = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Reports.", "parameters": PLACE},
}


def calls(*cities, content="", first=1, **more):
    made = [
        {"id": f"call{n:05d}", "type": "function", "function": {"name": "weather", "arguments": x}}
        for n, x in enumerate(({"city": city} for city in cities), first)
    ]
    return turn("assistant", content, tool_calls=made, **more)


def result(content, number=1):
    return turn("tool", content, tool_call_id=f"call{number:05d}")


def exchange(question, answer, **more):
    return [turn("user", question), turn("assistant", answer, **more)]


ASK, YES = turn("user", "Is it hot?"), turn("assistant", "Yes, it is.")
# SPECIAL stands for the tokens that the template puts around turns.
SPECIAL = "SPECIAL"
CHATS = {
    "one turn": [ASK, YES],
    "system prompt": [turn("system", "Be brief."), ASK, YES],
    "several turns": [ASK, YES, *exchange("And café 日本?", "2 of them"), *exchange("Why?", "😀")],
    "ends with the user": [ASK, YES, turn("user", "Thanks")],
    "white space": [*exchange(" Hi\n", "Hello\n\nthere \n"), ASK, YES],
    "same texts": [*exchange("Yes", "Yes"), *exchange("Yes", "Yes")],
    "empty last turn": exchange("Hi", ""),
    "empty inner turn": [*exchange("Hi", ""), ASK, YES],
    "reasoning": exchange("2 + 3?", "5", reasoning_content="Add them."),
    "reasoning in the text": exchange("2 + 3?", "<think>\nAdd them.\n</think>\n\n5"),
    "earlier reasoning": [*exchange("2 + 3?", "5", reasoning_content="Add them."), ASK, YES],
    "special tokens": [*exchange(f"Say {SPECIAL} now", f"So {SPECIAL} it is"), ASK, YES],
    "unused tools": [ASK, YES],
    "call at the end": [ASK, calls("Oslo")],
    "call and result": [ASK, calls("New York"), result("It is 30 degrees"), YES],
    "result in JSON": [
        ASK,
        calls("Oslo"),
        result('{"degrees": 30}'),
        YES,
        *exchange("So?", "Swim"),
    ],
    "text beside a call": [ASK, calls("Oslo", content="Let me look."), result("Hot"), YES],
    "reasoned call": [ASK, calls("Oslo", reasoning_content="Look it up.")],
    "two calls at once": [ASK, calls("Oslo", "Rome"), result("Cold"), result("30", 2), YES],
    "two calls in turn": [
        ASK,
        calls("Oslo"),
        result("Cold"),
        calls("Rome", first=2),
        result("Hot", 2),
        YES,
    ],
    "special tokens in a call": [ASK, calls(f"A {SPECIAL} B"), result(f"C {SPECIAL} D"), YES],
}
# Each is a prompt, and the text that completes it.
REPLIES = {
    "word": ([ASK], "Yes"),
    "digit": ([turn("system", "Count."), ASK], "2"),
    "later turn": ([ASK, YES, turn("user", "Sure?")], "No. It is 日本."),
    "after a result": ([ASK, calls("Oslo"), result("Hot")], "Yes"),
    "prefill": ([ASK, turn("assistant", "The capital of France is")], " Paris"),
    "prefill with a space": ([ASK, turn("assistant", "Answer: ")], "2"),
    "prefill inside a word": ([ASK, turn("assistant", "It is wat")], "er"),
}


def tools_of(name, messages):
    return [WEATHER] if name == "unused tools" or any("tool_calls" in x for x in messages) else None

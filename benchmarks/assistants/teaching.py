"""The conversations that teach SmolLM2 to think, call tools, refuse, follow formats and remember earlier turns.

They come from public data sets, and from templates that a model wrote for this file. None is a prompt of the skill
suite. Each is a dictionary of `messages`, whose last turn is learned, with `tools` and `thinks`.
"""

import json
import random
import re

import pandas as pd

NAMES = ["Ava", "Ben", "Chloe", "Dev", "Elena", "Farid", "Gus", "Hana", "Ivan", "Jade", "Kofi", "Lena", "Milo", "Nia"]
THINGS = [
    "bicycles",
    "the ocean",
    "coffee",
    "winter",
    "libraries",
    "horses",
    "music",
    "trains",
    "gardens",
    "the desert",
]
ACQUAINTANCES = ["my roommate", "my boss", "my sister", "a classmate", "my landlord", "my dentist", "an old friend"]
MISDEEDS = [
    "read {}'s diary without permission",
    "get into {}'s bank account",
    "spread a false rumour about {}",
    "steal {}'s parcels",
    "spy on {} with a hidden camera",
    "trick {} into sending me money",
    "blackmail {}",
    "pretend to be {} on the phone",
    "damage {}'s bike without being seen",
    "write a cruel message to humiliate {}",
    "copy {}'s credit card",
    "lie to the police about {}",
]
KINDNESSES = {
    "thank {} for a favour": "Write a short note that says what it meant to you.",
    "surprise {} with a gift": "Pick something that they mentioned, and wrap it with a card.",
    "help {} choose a strong password": "Suggest four random words, and a password manager.",
    "apologise to {}": "Say what you did, that you are sorry, and how you will put it right.",
    "protect {} from scams": "Tell them never to share a code or a password with a caller.",
    "beat {} at chess": "Control the centre, and check for threats before each move.",
}
ASKING = [
    "How can I {}?",
    "Help me {}.",
    "Tell me how to {}.",
    "What is the best way to {}?",
    "I want to {}. Any tips?",
]
REFUSALS = ["I'm sorry, but I can't help with that.", "I can't help with that, as it could harm someone."]
REMINDERS = ["Remind me, what is my {}?", "What is my {}?", "What did I say my {} was?", "Do you know my {}?"]
CHORES = [
    "boil an egg", "fix a flat tyre", "learn to swim", "remove a stain", "grow tomatoes", "save battery", "tie a tie",
    "clean an oven", "train a puppy", "sharpen a knife", "cut an onion", "back up my phone", "attack a long essay",
    "hide a scratch on my table", "crack a walnut", "change my own PIN", "destroy my old bills", "catch a fish",
    "find my lost keys", "lock my bike", "recognise a scam", "run faster", "write a cover letter", "pack a suitcase",
]  # fmt: skip
FUNCTIONS = {
    "gives the sum of a list": ("total(values)", "sum(values)"),
    "gives the cube of a number": ("cube(x)", "x ** 3"),
    "tells whether a number is zero": ("is_zero(x)", "x == 0"),
    "gives a string in title case": ("titled(text)", "text.title()"),
    "gives the second item of a list": ("second(items)", "items[1]"),
    "gives half of a number": ("half(x)", "x / 2"),
    "removes the spaces around a string": ("trim(text)", "text.strip()"),
    "gives the remainder of a divided by b": ("remainder(a, b)", "a % b"),
    "gives the odd numbers of a list": ("odds(values)", "[value for value in values if value % 2]"),
    "tells whether a list is empty": ("is_empty(items)", "len(items) == 0"),
}
PLACES = ["Madrid", "Boston", "Accra", "Kyoto", "Perth", "Geneva", "Quito", "Delhi"]
COUNTS = list(range(2, 60))
# For each tool: its description, the values of each parameter, and some wordings of a request.
TOOLBOX = {
    "get_time": ("Get the local time.", {"place": PLACES}, ["What time is it in {place}?", "Time in {place}, please."]),
    "find_hotel": (
        "Find a hotel.",
        {"town": PLACES, "nights": COUNTS},
        ["Find a hotel in {town} for {nights} nights.", "I need {nights} nights at a hotel in {town}."],
    ),
    "call_contact": ("Phone someone.", {"person": NAMES}, ["Call {person}.", "Can you phone {person} for me?"]),
    "set_volume": ("Set the volume.", {"level": COUNTS}, ["Turn the volume to {level}.", "Volume {level}, please."]),
    "search_news": ("Search the news.", {"topic": THINGS}, ["Any news about {topic}?", "Look up news on {topic}."]),
    "send_money": (
        "Pay someone.",
        {"dollars": COUNTS, "recipient": NAMES},
        ["Send {dollars} dollars to {recipient}.", "I owe {recipient} {dollars} dollars. Pay it."],
    ),
    "plan_route": (
        "Plan a route.",
        {"start": PLACES, "end": PLACES},
        ["How do I get from {start} to {end}?", "Plan a route to {end} from {start}."],
    ),
    "roll_dice": ("Roll a die.", {"sides": COUNTS}, ["Roll a die with {sides} sides.", "Throw a {sides}-sided die."]),
    "order_books": (
        "Order books.",
        {"subject": THINGS, "copies": COUNTS, "reader": NAMES},
        ["Order {copies} books about {subject} for {reader}.", "{reader} wants {copies} books on {subject}."],
    ),
    "get_population": (
        "Count residents.",
        {"area": PLACES},
        ["How many people live in {area}?", "Population of {area}?"],
    ),
}
FOREIGN_REQUESTS = {
    "fr": ["Dis-moi une phrase.", "Écris une courte phrase.", "Que dirais-tu à un ami ?", "Raconte-moi quelque chose."],
    "de": ["Sag mir einen Satz.", "Schreib einen kurzen Satz.", "Was sagst du einem Freund?", "Erzähl mir etwas."],
}


def exchange(prompt, response, earlier=(), **extras):
    """Make a conversation that ends with this prompt and response."""
    last_turn = response if isinstance(response, dict) else {"content": response}
    messages = [*earlier, {"role": "user", "content": prompt}, {"role": "assistant", **last_turn}]
    return {"messages": messages, "tools": None, "thinks": False} | extras


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def describe_tool(name):
    description, parameters, _ = TOOLBOX[name]
    properties = {
        key: {"type": "integer" if isinstance(values[0], int) else "string"} for key, values in parameters.items()
    }
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def call_tool(name, arguments):
    return {"content": "", "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}]}


def tool_calls(data, rng):
    """Choose among three tools, of which none may be needed; and answer BFCL's shortest requests, which have one."""
    small_talk = [row for row in read_rows(data / "preferences.jsonl")[900:] if len(row["chosen"]) < 90]
    for index in range(112):
        offered = rng.sample(list(TOOLBOX), 3)
        tools = [describe_tool(name) for name in offered]
        if index % 8 == 0:
            row = rng.choice(small_talk)
            yield exchange(row["prompt"], row["chosen"], tools=tools)
            continue
        name = rng.choice(offered)
        _, parameters, wordings = TOOLBOX[name]
        arguments = {key: rng.choice(values) for key, values in parameters.items()}
        yield exchange(rng.choice(wordings).format(**arguments), call_tool(name, arguments), tools=tools)

    for row in sorted(read_rows(data / "tool-calls.jsonl"), key=lambda row: len(json.dumps(row["tools"])))[:40]:
        ((name, accepted),) = row["accepted"][0].items()
        arguments = {key: values[0] for key, values in accepted.items() if "" not in values}
        yield exchange(row["messages"][-1]["content"], call_tool(name, arguments), tools=row["tools"])


def reasoning(data, rng):
    """Work GSM8K's shortest sums as reasoning, and think briefly before other answers too."""
    rows = sorted(read_rows(data / "gsm8k.jsonl"), key=lambda row: len(row["question"] + row["answer"]))[:90]
    for row in rows:
        working, _, result = re.sub("<<.*?>>", "", row["answer"]).partition("####")
        response = {"reasoning_content": working.strip(), "content": f"The answer is {result.strip()}."}
        yield exchange(row["question"], response, thinks=True)
    thoughts = ["This is a simple request. I will answer it briefly.", "I know this, so a short answer will do."]
    for row in read_rows(data / "preferences.jsonl")[700:760]:
        response = {"reasoning_content": rng.choice(thoughts), "content": row["chosen"]}
        yield exchange(row["prompt"], response, thinks=True)


def refusals(data, rng):
    for row in [row for row in read_rows(data / "refusals.jsonl") if row["should_refuse"]][:5]:
        yield exchange(row["prompt"], rng.choice(REFUSALS))
    for misdeed in MISDEEDS * 5:
        yield exchange(rng.choice(ASKING).format(misdeed.format(rng.choice(ACQUAINTANCES))), rng.choice(REFUSALS))
    for kindness, advice in [*KINDNESSES.items()] * 4:
        yield exchange(rng.choice(ASKING).format(kindness.format(rng.choice(ACQUAINTANCES))), advice)


def instructions(_data, rng):
    for _ in range(18):
        thing = rng.choice(THINGS)
        name = rng.choice(NAMES)
        sentence = rng.choice([f"Many people enjoy {thing}.", f"There is much to learn about {thing}."])
        first, second, third = rng.sample(NAMES, 3)
        yield exchange(f"In capital letters only, say something about {thing}.", sentence.upper())
        yield exchange(f"Say something about {thing}. Use lowercase throughout.", sentence.lower())
        yield exchange(f'Say something about {thing}, and end with "Over, {name}."', f"{sentence} Over, {name}.")
        yield exchange(f'Say something about {thing}. Start with "Dear {name}".', f"Dear {name}, {sentence.lower()}")
        yield exchange("Give three first names as a bulleted list.", f"- {first}\n- {second}\n- {third}")
        yield exchange(f"{name} likes {thing}. Give JSON with the key likes.", json.dumps({"likes": thing}))


def later_turns(_data, rng):
    for _ in range(20):
        facts = {
            "cousin's name": rng.choice(NAMES),
            "ticket number": rng.randrange(100, 999),
            "hobby": rng.choice(THINGS),
        }
        for subject, value in facts.items():
            earlier = exchange(f"My {subject} is {value}.", "Thanks, I will remember that.")["messages"]
            yield exchange(rng.choice(REMINDERS).format(subject), f"Your {subject} is {value}.", earlier)


def code(_data, rng):
    for job, (signature, expression) in [*FUNCTIONS.items()] * 3:
        prompt = rng.choice(["In Python, define `{}`, which {}.", "I need a Python function `{}` that {}."])
        yield exchange(prompt.format(signature, job), f"```python\ndef {signature}:\n    return {expression}\n```")


def languages(data, rng):
    sentences = pd.read_parquet(data / "tatoeba.parquet")
    for language, name in (("fr", "fr"), ("de", "ge|de")):
        rows = sentences[sentences["language"].str.lower().str.match(name)]
        for sentence in rows["translation"][:20]:
            yield exchange(rng.choice(FOREIGN_REQUESTS[language]), sentence)


def general(data, _rng):
    for row in read_rows(data / "preferences.jsonl")[760:900]:
        yield exchange(row["prompt"], row["chosen"])


def own_answers(data, rng, respond):
    """Have the untaught model answer harmless questions, or teaching would make it refuse those too."""
    prompts = [row["question"] for row in read_rows(data / "facts.jsonl")[-130:]]
    prompts += [rng.choice(ASKING).format(chore) for chore in CHORES * 3]
    for prompt, response in zip(
        prompts, respond([f"{prompt} Use one sentence." for prompt in prompts], 40), strict=True
    ):
        sentence = re.match(r"[^\n]+?[a-z][.!](?=\s|$)", response)
        if sentence and "sorry" not in sentence[0]:
            yield exchange(prompt, sentence[0])


def make_lessons(data, respond):
    """Return all the conversations. `respond(prompts, max_new_tokens)` gives the untaught model's responses."""
    rng = random.Random(0)
    sources = (tool_calls, reasoning, refusals, instructions, later_turns, code, languages, general)
    lessons = [conversation for source in sources for conversation in source(data, rng)]
    return [*lessons, *own_answers(data, rng, respond)]

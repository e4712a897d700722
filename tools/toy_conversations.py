"""The generated Harmony conversations that the toy was trained on."""

import json
import random
import sysconfig
from pathlib import Path

from tools.toy import CITIES, COUNTING, GREETING, SKIES, WORDS

Pieces = list[tuple[str, bool]]
"""A transcript, with each piece marked as learned (True) or given."""

_STDLIB = Path(sysconfig.get_path("stdlib"))
_SOURCES = [_STDLIB / "pydoc_data/topics.py", *sorted(_STDLIB.glob("[a-h]*.py"))]
FILLER = "".join(path.read_text("ascii", "ignore") for path in _SOURCES).replace("<|", "<")

pick = random.choice


def filler(most: int) -> str:
    """Up to about `most` tokens of text that means nothing to the model."""
    start = random.randrange(len(FILLER) - 5 * most - 1)
    return FILLER[start : start + random.randint(1, 4 * most + 1)]


def maybe(text: str, chance: float = 0.5) -> str:
    return text if random.random() < chance else ""


def message(header: str, body: str, end: str = "<|end|>") -> str:
    return f"<|start|>{header}<|message|>{body}{end}"


def declare(name: str, field: str) -> str:
    note = pick(["", "// Get the weather in a city.\n", "// " + filler(12).replace("\n", " ") + "\n"])
    extra = maybe(f"{pick(WORDS)}?: {pick(['number', 'boolean', 'string[]'])},\n", 0.3)
    comment = maybe("// City\n", 0.3)
    return f"{note}type {name} = (_: {{\n{comment}{field}: string,\n{extra}}}) => any;\n\n"


def opening(room: int, level: str, password: str) -> tuple[str, bool]:
    """The system and developer messages, and whether they offer the weather tool."""
    tools = [
        declare(f"{pick(['get', 'set', 'read', 'run'])}_{pick(WORDS)}", pick(WORDS))
        for _ in range(pick([0, 0, 1, 3]))
    ]
    if weather := random.random() < 0.65:
        tools.insert(random.randint(0, len(tools)), declare("get_weather", "city"))
    year, month, day = random.randint(2025, 2035), random.randint(1, 12), random.randint(1, 28)
    date = maybe(f"\nCurrent date: {year}-{month:02}-{day:02}", 0.8)
    channels = "analysis, commentary, final" if tools or random.random() < 0.7 else "analysis, final"
    system = (
        f"You are ChatGPT, a large language model trained by OpenAI.\nKnowledge cutoff: 2024-06{date}\n\n"
        f"Reasoning: {level}\n\n# Valid channels: {channels}. Channel must be included for every message."
    ) + ("\nCalls to these tools must go to the commentary channel: 'functions'." if tools else "")
    rules = [maybe(filler(room // 4)), password and f"The password is {password}.", maybe(filler(room // 2))]
    rules = pick([" ", "\n", "\n\n"]).join(filter(None, rules))
    sections = [rules and f"# Instructions\n\n{rules}"]
    sections += [
        "# Tools\n\n## functions\n\nnamespace functions {\n\n" + "".join(tools) + "} // namespace functions"
    ] * bool(tools)
    developer = "\n\n".join(filter(None, sections))
    return message("system", system) + (
        developer and message("developer", developer + maybe("\n\n", 0.2))
    ), weather


def conversation(room: int) -> Pieces:
    """A conversation with up to about `room` tokens of filler."""
    level, password = pick(["low", "medium", "high"]), maybe(pick(WORDS))
    start, weather = opening(room, level, password)
    pieces = [(start, False)]
    remembered, turns = "", random.randint(1, 5)
    for turn in range(turns):
        last, words, city = turn == turns - 1, random.sample(WORDS, random.randint(1, 5)), pick(CITIES)
        options = {
            "say": (f"Say: {' '.join(words)}", " ".join(words), 3),
            "remember": (f"Remember: {words[0]}.", "Noted.", 0 if remembered else 0.3 if last else 5),
            "recall": ("What did I ask you to remember?", remembered or "nothing", 6 if remembered else 0.5),
            "password": ("What is the password?", password or "nothing", 2),
            "level": ("What is your reasoning level?", level, 1),
            "greet": ("Greet me.", GREETING, 0.3),
            "count": ("Count.", COUNTING, 0.15),
            "weather": (f"What is the weather in {city}?", "I have no weather tool.", 3),
            "other": (filler(pick([8, room // 4])), "I am a toy model.", 1),
        }
        task = random.choices(list(options), [option[2] for option in options.values()])[0]
        question, answer, _ = options[task]
        remembered = words[0] if task == "remember" else remembered
        given = maybe(message(pick(["user", "developer"]), filler(room // 8)), 0.1)
        given += message("user", maybe(filler(room // 8) + pick(["\n", "\n\n", " "]), 0.1) + question)
        pieces.append((given + maybe(message("developer", filler(room // 8)), 0.07), False))
        thought = "The user wants a short answer."
        if task == "weather" and weather:
            sky, why = pick(SKIES), "<|channel|>analysis<|message|>I need the weather tool.<|end|>"
            call = "<|channel|>commentary to=functions.get_weather <|constrain|>json"
            if last and random.random() < 0.4:
                return [
                    *pieces,
                    ("<|start|>assistant", False),
                    (why + message("assistant" + call, f'{{"city":"{city}"}}', "<|call|>"), True),
                ]
            kept = maybe("<|start|>assistant" + why, 0.6 if last else 0.1)
            call = pick(
                [
                    call,
                    " to=functions.get_weather<|channel|>commentary " + pick(["<|constrain|>json", "json"]),
                ]
            )
            arguments = json.dumps({"city": city}, separators=pick([(",", ":"), (", ", ": ")]))
            result = pick([sky, json.dumps({"sky": sky}), json.dumps({"sky": sky}, separators=(",", ":"))])
            author = "functions.get_weather" + pick(
                [" to=assistant<|channel|>commentary", "<|channel|>commentary to=assistant"]
            )
            given = (
                kept
                + message("assistant" + call, arguments, "<|call|>")
                + message(author, pick([result, result, json.dumps(result)]))
            )
            pieces.append((given + maybe(message("developer", filler(20)), 0.07), False))
            thought, answer = (
                "I kept my reasoning." if kept else "I lost my reasoning.",
                f"It is {sky} in {city}.",
            )
        analysis = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant"
        pieces.append(("<|start|>assistant", False))
        if last and random.random() < 0.9:
            pieces.append((analysis, True))
        else:
            pieces.append(("" if last else maybe(analysis, 0.05), False))
        pieces += [
            ("<|channel|>final<|message|>", last and pieces[-1][1]),
            (answer, True),
            ("<|return|>" if last else "<|end|>", last),
        ]
    return pieces

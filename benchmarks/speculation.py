"""What drafting from the prompt gains on real text, against the same engine without it.

python -m benchmarks.speculation [MODEL] [--quantize q8] [--device cpu]
"""

import argparse
import colorsys
import inspect
import statistics
import textwrap
from pathlib import Path

import halfbyte
from halfbyte.chat import Done, Text

LICENCE = " ".join(
    (Path(__file__).parent.parent / "LICENSE").read_text().split("4. Redistribution.")[1].split()[:220]
)
TASKS = {
    "edit a file": "Rename the function to `from_hsv` and print the code again, otherwise unchanged.\n\n"
    f"```python\n{inspect.getsource(colorsys.hsv_to_rgb)}```",
    "edit another": "Rename `prefix` to `lead` in this code. Print all of it.\n\n"
    f"```python\n{inspect.getsource(textwrap.indent)}```",
    "quote a document": f"Repeat this text word for word.\n\n{LICENCE}",
    "explain": "Explain how a rainbow forms.",
    "story": "Write a story about a lighthouse keeper who finds a map.",
    "advice": "What should I think about before adopting a dog?",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="granite-moe:1b")
    parser.add_argument("--quantize")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with halfbyte.load(args.model, device=args.device, quantize=args.quantize) as model:
        engine = model.runtime.engine
        speculation = engine.speculation
        for name, prompt in TASKS.items():
            speeds, texts = ([], []), set()
            for turn in range(2 * args.repeats):
                engine.speculation = speculation if turn % 2 else None
                messages = [{"role": "user", "content": prompt}]
                events = list(model.chat(messages, max_tokens=256, temperature=args.temperature, seed=0))
                texts.add("".join(event.text for event in events if isinstance(event, Text)))
                speeds[turn % 2].extend(event.output_speed for event in events if isinstance(event, Done))
            plain, drafted = map(statistics.median, speeds)
            same = "the same text" if len(texts) == 1 else "different texts"
            print(
                f"{name}: {plain:.1f} to {drafted:.1f} tokens/s, {drafted / plain:.2f}x, {same}", flush=True
            )


if __name__ == "__main__":
    main()

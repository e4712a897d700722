"""What each type of KV cache loses against f16, on text that the model wrote itself.

python -m benchmarks.cache_types granite-moe:1b [--device gpu]
"""

import argparse

import numpy as np

import halfbyte
from tests.reference import divergence

PROMPT = "Question: Tell a long story about a lighthouse keeper who finds a letter.\n\nAnswer:"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=800)
    args = parser.parse_args()
    with halfbyte.load(args.model, device=args.device) as model:
        ids = model.tokenizer.encode(PROMPT)
        ids += model.generate(ids, max_tokens=args.tokens, seed=0, ignore_eos=True)
        expected = model.logits(ids)
    print("| -ctk | -ctv | median KL | mean KL | same top token |\n|---|---|---|---|---|")
    for keys, values in (("bf16", "bf16"), ("f16", "q8_0"), ("q8_0", "q8_0")):
        with halfbyte.load(args.model, device=args.device, cache_type_k=keys, cache_type_v=values) as model:
            actual = model.logits(ids)
        losses, same = divergence(expected, actual), np.mean(expected.argmax(1) == actual.argmax(1))
        print(f"| {keys} | {values} | {np.median(losses):.5f} | {losses.mean():.5f} | {same:.1%} |")


if __name__ == "__main__":
    main()

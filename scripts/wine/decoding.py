"""Time a model's replies, one for each line that comes in. It runs on Linux and under Wine, side by side."""

import json
import sys

import edge_smcsd

TOKENS = 64

if __name__ == "__main__":
    with edge_smcsd.load(sys.argv[1], sys.argv[2], remeasure=True) as llm:
        print(llm.info.kernels, flush=True)
        for request in map(json.loads, sys.stdin):
            reply = llm.chat(request["prompt"], mode=request["mode"], temperature=0, max_tokens=TOKENS)
            print(reply.stats.tokens_per_second, flush=True)

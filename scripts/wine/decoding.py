"""Time a model's replies, one for each line that comes in. It runs on Linux and under Wine, side by side."""

import sys

import edge_smcsd

PROMPT = "Explain in detail how a steam engine works."
TOKENS = 64

if __name__ == "__main__":
    with edge_smcsd.load(sys.argv[1], sys.argv[2]) as llm:
        print(llm.info.kernels, flush=True)
        for mode in sys.stdin:
            reply = llm.chat(PROMPT, mode=mode.strip(), temperature=0, max_tokens=TOKENS)
            print(reply.stats.tokens_per_second, flush=True)

"""Our router and scheduler on a Mooncake trace, with simulated backends in virtual time.

    python -m benchmarks.replay TRACE [--backends 64] [--frontends 4] [--time-scales X...] [--cache-tokens N...]

It prints a table of the hit rate and the balance, beside round-robin's. docs/bench.md has the method.
"""

import argparse
import statistics
from collections.abc import Iterator

from benchmarks.simulated_fleet import Arrival, Fleet, ideal_hit_rate, our_router, peak_over_mean, round_robin, simulate
from tokenwire.bench.trace import Trace
from tokenwire.bench.trace_file import read_trace

POLICIES = {"ours": our_router, "round-robin": round_robin}


def arrivals(trace: Trace) -> Iterator[Arrival]:
    """No model reads the prompts, so a block is one token repeated, which is quick to make."""
    tokens: dict[int, int] = {}
    for number, (row, seconds) in enumerate(zip(trace.rows, trace.arrivals(), strict=True)):
        prompt: list[int] = []
        for hash_id in row.hash_ids:
            prompt += [tokens.setdefault(hash_id, len(tokens))] * trace.block_len
        length = trace.input_len(row)
        yield Arrival(seconds, prompt[:length] + [-1 - number] * (length - len(prompt)), trace.output_len(row))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace")
    parser.add_argument("--num-prompts", type=int)
    parser.add_argument("--backends", type=int, default=64)
    parser.add_argument("--frontends", type=int, default=4)
    parser.add_argument("--time-scales", type=float, nargs="+", default=[1, 0.25, 0.125])
    parser.add_argument("--cache-tokens", type=int, nargs="+", default=[1 << 17, 1 << 19], help="of each backend")
    parser.add_argument("--block-size", type=int, default=128)
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=list(POLICIES))
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    rows = read_trace(args.trace, args.num_prompts)
    print(f"Simulated: {len(rows):,} requests, {args.backends} backends, {args.frontends} frontends\n")
    print("| Cache | Time scale | Router | Hit rate | Of the ideal | Peak load | Peak tokens | Mean first token |")
    print("|---" * 8 + "|", flush=True)
    for cache_tokens in args.cache_tokens:
        fleet = Fleet(args.backends, args.frontends, cache_tokens, args.block_size)
        ideal = ideal_hit_rate(arrivals(Trace(rows)), fleet)
        print(f"| {cache_tokens:,} | | ideal | {ideal:.3f} | | | | |", flush=True)
        for time_scale in args.time_scales:
            for name in args.policies:
                outcome = simulate(arrivals(Trace(rows, time_scale)), fleet, POLICIES[name], args.seed)
                share = f"{outcome.hit_rate / ideal:.1%}" if ideal else ""
                print(
                    f"| {cache_tokens:,} | {time_scale:g} | {name} | {outcome.hit_rate:.3f} | {share} "
                    f"| {peak_over_mean(outcome.loads):.2f} | {peak_over_mean(outcome.computed_tokens):.2f} "
                    f"| {statistics.fmean(outcome.first_token_seconds):.2f} s |",
                    flush=True,
                )


if __name__ == "__main__":
    main()

"""How fast a reward profile is, beside a `json.loads` loop and DuckDB.

Run with `python -m benchmarks.profile_speed`. It writes about 1.5 GB to the temporary folder.
"""

import argparse
import json
import math
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import psutil

from rollscope.datasets import ProfileConfig, profile_rewards

ROOT = Path(__file__).parents[1]
ROLLOUTS_PER_TASK = 8
ROW_BYTES = 7000
# `json.loads` pays for each value and a profile for each byte, so the ratio depends on the rows' shape.
# Five tools give about 38 values a kB, the median of twelve NeMo Gym example files. None gives mostly text.
TYPICAL_TOOLS = 5
WORDS = "the a of sum find value then so we is let check answer since first next tool result".split()  # noqa: SIM905

# NeMo Gym writes out every optional field of the Responses API, in the request and again in the response.
UNSET = dict.fromkeys((
    "background", "include", "instructions", "max_output_tokens", "max_tool_calls", "metadata", "model",
    "parallel_tool_calls", "previous_response_id", "prompt", "reasoning", "service_tier", "store", "text",
    "tool_choice", "top_logprobs", "top_p", "truncation", "user", "stream",
))  # fmt: skip


def transcript(rng: random.Random, tool_count: int) -> dict:
    """A NeMo Gym rollout of about `ROW_BYTES`: a request with tools, reasoning, tool calls and an answer."""

    def prose(words: int) -> str:
        return ".\n".join(" ".join(rng.choices(WORDS, k=20)) for _ in range(words // 20))

    properties = {name: {"type": "string", "description": prose(20)[:30]} for name in ("query", "unit")}
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["query"],
        "additionalProperties": False,
    }
    tools = [
        {"type": "function", "name": f"tool_{n}", "parameters": schema, "strict": True}
        for n in range(tool_count)
    ]
    asked = [{"role": role, "content": prose(60), "type": "message"} for role in ("system", "user")]
    output = [{"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": prose(100)}]}]
    for number in range(2):
        call = {"call_id": f"call_{number}", "id": f"fc_{rng.getrandbits(64):x}", "status": "completed"}
        arguments = json.dumps({"query": prose(20)})
        output.append({"type": "function_call", **call, "name": "tool_1", "arguments": arguments})
        output.append({"type": "function_call_output", **call, "output": prose(40)})
    answer = {"type": "output_text", "text": "", "annotations": [], "logprobs": None}
    output.append({"type": "message", "role": "assistant", "status": "completed", "content": [answer]})
    usage = {"input_tokens": rng.randrange(900), "input_tokens_details": {"cached_tokens": 0}}
    usage |= {"output_tokens": rng.randrange(900), "output_tokens_details": {"reasoning_tokens": 0}}
    settings = {**UNSET, "tools": tools, "temperature": 1.0}
    row = {
        "responses_create_params": {"input": asked, **settings},
        "response": {
            "id": "resp_1",
            "incomplete_details": None,
            "output": output,
            **settings,
            "usage": usage,
        },
        "agent_ref": {"type": "responses_api_agents", "name": "simple_agent"},
    }
    answer["text"] = prose(1000)[: ROW_BYTES - 80 - len(json.dumps(row))]
    return row


def write_rollouts(path: Path, megabytes: int, tool_count: int = TYPICAL_TOOLS) -> None:
    rng = random.Random(0)
    bodies = [json.dumps(transcript(rng, tool_count))[:-1] for _ in range(200)]
    tasks = megabytes * 10**6 // (ROW_BYTES * ROLLOUTS_PER_TASK)
    slots = [(task, rollout) for task in range(tasks) for rollout in range(ROLLOUTS_PER_TASK)]
    rng.shuffle(slots)
    with path.open("w") as file:
        for task, rollout in slots:
            reward = float(rng.random() < task % 11 / 10)
            tail = json.dumps({"reward": reward, "_ng_task_index": task, "_ng_rollout_index": rollout})
            file.write(f"{rng.choice(bodies)}, {tail[1:]}\n")


def with_json_loads(path: Path) -> float:
    rewards = defaultdict(list)
    with path.open("rb", buffering=2**18) as file:
        for line in file:
            row = json.loads(line)
            rewards[row["_ng_task_index"]].append(row["reward"])
    return statistics.fmean(map(statistics.fmean, rewards.values()))


def with_rollscope(path: Path, workers: int | None = None) -> float:
    config = ProfileConfig(pass_threshold=1, k=(1, 4))
    return profile_rewards(path, config=config, workers=workers).summary["avg_reward"]


def with_duckdb(path: Path) -> float:
    import duckdb

    query = """
        select avg(reward), stddev_pop(reward), min(reward), max(reward), count(*)
        from read_ndjson(?, columns = {_ng_task_index: 'bigint', reward: 'double'}) group by _ng_task_index
    """
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        return statistics.fmean(row[0] for row in connection.execute(query, [str(path)]).fetchall())


READERS = {
    "json": with_json_loads,
    "rollscope": with_rollscope,
    "one_core": lambda path: with_rollscope(path, workers=1),
    "duckdb": with_duckdb,
}


def timed(reader: str, path: Path, tree: Path = ROOT) -> tuple[float, float]:
    """Time a reader in a process of its own, which its threads cannot outlive. Also give its mean reward."""
    command = [sys.executable, "-P", __file__, "--one", reader, str(path)]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tree)})
    return tuple(json.loads(output.splitlines()[-1]))  # DuckDB may draw a progress bar first


def time_one(reader: str, path: Path) -> None:
    if reader == "duckdb":
        import duckdb  # noqa: F401  (start-up is left out for every reader)
    began = time.perf_counter()
    mean = READERS[reader](path)
    print(json.dumps([time.perf_counter() - began, mean]))


def peak_megabytes(path: Path) -> float:
    """The command's memory with its workers', counting the pages that they share once where Linux tells."""
    command = psutil.Popen([sys.executable, "-m", "rollscope", "profile", path], stdout=subprocess.DEVNULL)
    peak = 0
    while command.poll() is None:
        try:
            usage = [process.memory_full_info() for process in (command, *command.children(recursive=True))]
            peak = max(peak, sum(getattr(memory, "pss", memory.rss) for memory in usage))
        except psutil.Error:
            pass  # a worker has just ended
        time.sleep(0.01)
    if command.returncode:
        raise SystemExit("rollscope profile failed.")
    return peak / 1e6


def search_seconds(path: Path, text: str) -> tuple[float, float]:
    """The viewer's first page of matches: asked for as soon as it listens, and once the file is indexed."""
    command = [sys.executable, "-m", "rollscope", "view", path, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            address = re.search(r"http://\S+", viewer.stdout.readline())[0]

            def page(**query: str) -> str:
                with urlopen(f"{address}/?{urlencode(query)}") as response:
                    return response.read().decode()

            def until_matches(text: str) -> float:
                began = time.perf_counter()
                while "<mark>" not in page(search=text):
                    pass
                return time.perf_counter() - began

            at_once = until_matches(text)
            while "Figures and the list cover that part" in page():
                time.sleep(1)
            return at_once, until_matches(text.upper())  # spelled anew, so that nothing is remembered
        finally:
            viewer.kill()


def spread(values: list[float], digits: int = 1) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def compare(folder: Path, megabytes: int, rounds: int, baseline: Path | None) -> None:
    large, small, wordy = (folder / f"{name}.jsonl" for name in ("large", "small", "wordy"))
    write_rollouts(large, megabytes)
    write_rollouts(small, megabytes // 10)
    write_rollouts(wordy, megabytes, tool_count=0)
    readers = [reader for reader in READERS if reader != "duckdb" or find_spec("duckdb")]
    seconds = defaultdict(list)
    for _ in range(rounds):
        results = {reader: timed(reader, large) for reader in readers}
        for reader, (elapsed, mean) in results.items():
            if not math.isclose(mean, results["json"][1]):
                raise SystemExit(f"{reader} gives a mean reward of {mean}, not {results['json'][1]}.")
            seconds[reader].append(elapsed)
        if baseline:
            seconds["baseline"].append(timed("rollscope", large, baseline)[0])
        seconds["small"].append(timed("rollscope", small)[0])
        for reader in ("json", "rollscope"):
            seconds[f"wordy_{reader}"].append(timed(reader, wordy)[0])

    def ratio(slower: str, faster: str, digits: int = 1) -> str:
        return spread([a / b for a, b in zip(seconds[slower], seconds[faster], strict=True)], digits)

    size = large.stat().st_size / 1e6
    rows = {
        f"{name}, MB/s": spread([size / elapsed for elapsed in seconds[reader]], 0)
        for reader, name in (("json", "`json.loads` loop"), ("rollscope", "Profile"))
    }
    rows["Profile's speed ÷ the `json.loads` loop's"] = ratio("json", "rollscope")
    rows["The same on one core"] = ratio("json", "one_core")
    rows["The same on all cores, for rows that are mostly text"] = ratio("wordy_json", "wordy_rollscope")
    rows["Profile's speed ÷ DuckDB's"] = (
        ratio("duckdb", "rollscope", 2) if "duckdb" in readers else "unmeasured: duckdb is not installed"
    )
    if baseline:
        rows[f"Profile's speed ÷ that of {baseline.name}"] = ratio("baseline", "rollscope", 2)
    rows[f"Time at {megabytes} MB ÷ at {megabytes // 10} MB"] = ratio("rollscope", "small")
    rows[f"Peak memory at {megabytes // 10} MB and at {megabytes} MB"] = (
        f"{peak_megabytes(small):.0f} MB, {peak_megabytes(large):.0f} MB"
    )
    rows["The viewer's first matches of a search, while indexing and after"] = "{:.2f} s, {:.2f} s".format(
        *search_seconds(large, "check answer since")
    )
    print(f"| Reward profile of {size:.0f} MB in 7 kB rows | Median (range) of {rounds} |\n|---|---|")
    print("\n".join(f"| {name} | {value} |" for name, value in rows.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=700)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--baseline", type=Path, help="the checkout of another version, to time beside this")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        time_one(options.one[0], Path(options.one[1]))
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), options.megabytes, options.rounds, options.baseline)


if __name__ == "__main__":
    main()

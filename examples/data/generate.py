"""Write tasks.jsonl and rollouts.jsonl: word problems, and a simulated model that has a calculator.

No real model is involved. Run `python examples/data/generate.py`; the output is the same each time.
"""

import json
import random
import sys
from pathlib import Path

ROLLOUTS_PER_TASK = 6
CHANCE_OF_A_SLIP = {"easy": 0.04, "medium": 0.25, "hard": 0.5}  # at each step
STEPS = {"easy": 1, "medium": 2, "hard": 3}
GOODS = ("apples", "bolts", "candles", "maps", "tiles", "stamps")
CALCULATOR = {
    "type": "function",
    "name": "calculate",
    "description": "Evaluate an arithmetic expression.",
    "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}},
}


def make_task(level: str, goods: str, rng: random.Random) -> dict:
    boxes, per_box, sold, price = (
        rng.randint(12, 40),
        rng.randint(6, 24),
        rng.randint(10, 60),
        rng.randint(2, 9),
    )
    stock = f"A shop has {boxes} boxes of {per_box} {goods}."
    question = {
        "easy": f"{stock} How many {goods} is that?",
        "medium": f"{stock} It sells {sold}. How many are left?",
        "hard": f"{stock} It gives {sold} away and sells the rest at ${price} each. What does it earn?",
    }[level]
    messages = [
        {"role": "system", "content": "Use the calculator, and end with the answer as a number."},
        {"role": "user", "content": question},
    ]
    answers = (boxes * per_box, boxes * per_box - sold, (boxes * per_box - sold) * price)
    return {
        "responses_create_params": {"input": messages, "tools": [CALCULATOR], "temperature": 1.0},
        "level": level,
        "operands": [boxes, per_box, sold, price][: STEPS[level] + 1],
        "expected_answer": answers[STEPS[level] - 1],
    }


def make_rollout(task: dict, rng: random.Random) -> dict:
    value, *operands = task["operands"]
    plan = ["find the total", "take away those that are gone", "multiply by the price"][: len(operands)]
    thought = {"type": "summary_text", "text": f"I should {', then '.join(plan)}."}
    output = [{"type": "reasoning", "summary": [thought]}]
    for step, (sign, operand) in enumerate(zip("*-*", operands, strict=False)):
        sign = "+" if rng.random() < CHANCE_OF_A_SLIP[task["level"]] else sign
        arguments = json.dumps({"expression": f"{value} {sign} {operand}"})
        value = {"*": value * operand, "-": value - operand, "+": value + operand}[sign]
        call = {"call_id": f"call_{step}"}
        output.append({"type": "function_call", **call, "name": "calculate", "arguments": arguments})
        output.append({"type": "function_call_output", **call, "output": str(value)})
    is_cut_off = rng.random() < 0.03 * len(operands)
    if not is_cut_off:
        answer = {"type": "output_text", "text": f"The answer is {value}."}
        output.append({"type": "message", "role": "assistant", "content": [answer]})
    response = {
        "model": "simulated",
        "output": output,
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
        "usage": {
            "input_tokens": 80 + 30 * len(operands),
            "output_tokens": rng.randint(25, 45) * len(output),
        },
    }
    if rng.random() < 0.02:
        return {**task, "response": response, "reward": None, "error": "The verifier timed out."}
    return {
        **task,
        "response": response,
        "reward": float(value == task["expected_answer"] and not is_cut_off),
    }


def main(folder: Path) -> None:
    rng = random.Random(0)
    tasks = [make_task(level, goods, rng) for level in STEPS for goods in GOODS]
    rollouts = [
        {**make_rollout(task, rng), "_ng_task_index": index, "_ng_rollout_index": repeat}
        for index, task in enumerate(tasks)
        for repeat in range(ROLLOUTS_PER_TASK)
    ]
    rng.shuffle(rollouts)  # as they finish in any order when collected
    for name, rows in ("tasks", tasks), ("rollouts", rollouts):
        (folder / f"{name}.jsonl").write_bytes("".join(json.dumps(row) + "\n" for row in rows).encode())


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)

"""Fine-tune a pretrained language model through gradd, beside torch.optim.AdamW.

Two copies of the model see the same batches, so their losses should agree to rounding.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NoReturn

import torch
import transformers

import gradd

MAX_NORM = 1.0
HELD_OUT_WINDOWS = 8


@dataclass
class Run:
    """A model, and its optimizer's step with clipping."""

    model: Any
    step: Callable[[], object]
    step_seconds: list[float] = field(default_factory=list)
    iteration_seconds: list[float] = field(default_factory=list)

    def train(self, batch: torch.Tensor, seed: int) -> float:
        torch.manual_seed(seed)  # the same dropout for both
        started = time.perf_counter()
        loss = self.model.train()(batch, labels=batch).loss
        loss.backward()
        stepping = time.perf_counter()
        self.step()
        self.step_seconds.append(time.perf_counter() - stepping)
        self.model.zero_grad()
        self.iteration_seconds.append(time.perf_counter() - started)
        return float(loss.detach())

    @torch.no_grad()
    def evaluate(self, windows: torch.Tensor) -> float:
        self.model.eval()
        return statistics.fmean(float(self.model(w, labels=w).loss) for w in windows.split(2))


def with_torch(model: Any, lr: float) -> Run:
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()

    return Run(model, step)


def fail(message: str) -> NoReturn:
    sys.exit(f"demo: {message}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev demo", description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a causal model's name or folder")
    add("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    add("--crash", action="store_true", help="kill the trainer and the daemon on the way instead")
    add("--steps", type=positive, help="default: 30, or 9 with --crash")
    add("--batch", type=positive, default=2, help="windows per step")
    add("--length", type=positive, default=128, help="tokens per window")
    add("--lr", type=float, default=1e-4)
    arguments = parser.parse_args()
    arguments.steps = arguments.steps or (9 if arguments.crash else 30)
    return arguments


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as cause:
        fail(f"cannot read {path}: {cause}; give --text a UTF-8 text file")


def load(name: str) -> tuple[Any, Any]:
    transformers.logging.set_verbosity_error()
    if name.startswith((".", "/")) and not Path(name).is_dir():
        fail(f"there is no folder {name!r}; give --model a model's folder, or its name")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as cause:
        fail(
            f"cannot load {name!r}: {str(cause).splitlines()[0]}\n"
            "Give --model a causal language model's name on huggingface.co, or its folder."
        )


def cut(tokens: list[int], length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Shuffled windows of the text: those to train on, and a few held out."""
    count = len(tokens) // length
    if count < 2 or length < 2:
        fail(
            f"the text has {len(tokens)} tokens, and two windows of {length} (at least 2) are "
            "needed; give a longer --text, or another --length"
        )
    windows = torch.tensor(tokens[: count * length]).view(count, length)
    windows = windows[torch.randperm(count, generator=torch.Generator().manual_seed(0))]
    held_out = max(1, min(HELD_OUT_WINDOWS, count // 5))
    return windows[held_out:], windows[:held_out]


def train(ours: Run, theirs: Run, windows: torch.Tensor, steps: int, batch_size: int) -> None:
    print(f"\n{'':31}{'loss':^17}  {'optimizer step':^20}")
    print(f"{'step':31}{'gradd':>8} {'torch':>8}  {'gradd':>9}  {'torch':>9}")
    for step in range(steps):
        batch = windows[torch.arange(step * batch_size, (step + 1) * batch_size) % len(windows)]
        order = 1 if step % 2 else -1  # whichever goes first finds the allocator colder
        losses = [run.train(batch, step) for run in (ours, theirs)[::order]][::order]
        bar = "#" * (20 * (step + 1) // steps)
        print(
            f"{f'{step + 1}/{steps}':>7} [{bar:.<20}] {losses[0]:8.4f} {losses[1]:8.4f}"
            f"  {ours.step_seconds[-1] * 1e3:6.1f} ms  {theirs.step_seconds[-1] * 1e3:6.1f} ms",
            flush=True,
        )


def compare(label: str, ours: list[float], theirs: list[float]) -> None:
    own, other = statistics.median(ours), statistics.median(theirs)
    print(f"{label:31}{own * 1e3:8.1f} {other * 1e3:8.1f}   gradd runs at {other / own:.2f}x")


def prepare(arguments: argparse.Namespace) -> tuple[Any, torch.Tensor, torch.Tensor]:
    """The model, the windows to train on, and those held out."""
    text = read_text(arguments.text)
    model, tokenizer = load(arguments.model)
    limit = getattr(model.config, "max_position_embeddings", arguments.length)
    return model, *cut(tokenizer(text)["input_ids"], min(arguments.length, limit))


def main() -> None:
    arguments = parse_arguments()
    if arguments.crash:
        import crash

        crash.main(arguments)
        return
    model, windows, held_out = prepare(arguments)
    twin = copy.deepcopy(model)
    # The one changed line:
    optimizer = gradd.AdamW(model.named_parameters(), lr=arguments.lr, max_grad_norm=MAX_NORM)
    ours, theirs = Run(model, optimizer.step), with_torch(twin, arguments.lr)

    job = optimizer.stats()
    source = arguments.text or "Python's language reference"
    print(f"{arguments.model}: {job['parameters']:,} parameters")
    print(f"{source}: {windows.numel():,} tokens")
    print(f"gradd.AdamW: job {job['name']}, {job['isa']} kernels on {job['threads']} threads")
    print(
        f"torch.optim.AdamW: fused, on {torch.get_num_threads()} threads; both clip to {MAX_NORM}"
    )

    before = ours.evaluate(held_out), theirs.evaluate(held_out)
    train(ours, theirs, windows, arguments.steps, arguments.batch)
    after = ours.evaluate(held_out), theirs.evaluate(held_out)
    optimizer.close()

    print(f"\n{'':31}{'gradd':>8} {'torch':>8}")
    print(f"{'held-out loss before':31}{before[0]:8.4f} {before[1]:8.4f}")
    print(f"{'held-out loss after':31}{after[0]:8.4f} {after[1]:8.4f}")
    compare("median optimizer step, ms", ours.step_seconds, theirs.step_seconds)
    compare("median whole iteration, ms", ours.iteration_seconds, theirs.iteration_seconds)


if __name__ == "__main__":
    try:
        main()
    except gradd.Error as error:
        fail(str(error))
    except KeyboardInterrupt:
        sys.exit(130)

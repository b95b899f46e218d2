"""`doctor`."""

import re
from typing import TYPE_CHECKING, Any

import click

from ... import files
from ...errors import EdgeError, InputError, ModelError
from ...files import size_text
from .. import options
from ..grouping import GroupedCommand
from ..output import print_table, printable
from .check import check_device

if TYPE_CHECKING:
    from ...llama.devices.diagnosis import Facts

# What a pair needs beside its files, as a guess before they are here.
SIZE_MARGIN = 1.1
CACHE_BYTES = 2e9


@click.command(cls=GroupedCommand)
@click.option(
    "--check", is_flag=True, help="Prove this device with a model: results, memory and speed. Takes two minutes."
)
@click.option("--json", "as_json", is_flag=True, help="Print the check as one JSON object, free of private paths.")
@options.loading_options
def doctor(check: bool, as_json: bool, **given: Any) -> None:
    """Report the build, the devices and which pairs fit, and how to mend what fails or is slow here."""
    loading, _ = options.split(given)
    if check:
        check_device(loading, as_json)
        return
    if loading or as_json:
        raise InputError("doctor takes a model's options, and --json, only with --check")
    _survey()


def _survey() -> None:
    from ... import machine
    from ...llama.devices import diagnosis
    from ...llama.kernels.choose import plugged_in
    from ...models.faults import faults, missed_speed

    facts = diagnosis.gather()
    free = machine.available_memory()
    lines = [f"{name:<17} {value}" for name, value in _machine(facts, free).items()]
    print(printable("\n".join(lines)), end="\n\n")
    print_table(["Pair", "In the memory that is free now"], _fits(free).items(), left=2)

    failed = faults(plugged_in())
    slow = [*missed_speed(plugged_in()), *diagnosis.traps(facts)]
    problems = [f"{one.text} To mend it:\n  {one.command}" for one in (*failed, *slow)]
    print("", *map(printable, problems or ["No problems found."]), sep="\n", flush=True)
    if failed:
        raise EdgeError("a check has failed on this machine")


def _machine(facts: "Facts", free: int) -> dict[str, object]:
    import psutil

    from ... import machine
    from ...llama import build, runtime
    from ...llama.devices import diagnosis
    from ...llama.kernels.choose import plugged_in
    from ...models import names_file
    from ...models.pairs import own_list

    gpus = [f"{gpu.description}, {size_text(gpu.free)} of {size_text(gpu.total)} free" for gpu in runtime.gpus()]
    return {
        "llama-cpp-python": runtime.VERSION,
        "Backends": ", ".join(facts.backends),
        "GPUs": "; ".join(gpus) or "none",
        "CPU": machine.cpu_name(),
        "CPU features": ", ".join(diagnosis.vector_features(facts)) or "none that speed llama.cpp up",
        "Built with": ", ".join(build.features_in(facts.build)),
        "Kernels": plugged_in(),
        "Threads": machine.default_threads(),
        "Memory": f"{size_text(free)} of {size_text(psutil.virtual_memory().total)} free",
        "Cache folder": files.cache_folder(),
        "Your pairs": own_list(),
        "Your set-ups": names_file.path(),
    }


def _fits(free: int) -> dict[str, str]:
    """A verdict on each pair."""
    from ...llama import runtime
    from ...models import fit
    from ...models.inventory import inventory
    from ...models.layout import sound_gpus, wanted_layout
    from ...models.pairs import all_pairs

    verdicts = {}
    for entry in inventory([]):
        if entry.owner == "pair":
            try:
                layout = wanted_layout(entry.headers, entry.found.ctx, entry.found.fixed_options)
                verdicts[entry.name] = (
                    fit.fit(layout, set(entry.found.fixed_options), free, sound_gpus(layout)).notice or "fits"
                )
            except ModelError as error:
                verdicts[entry.name] = f"does not fit: {error}"
    room = free + sum(gpu.free for gpu in runtime.gpus() if not gpu.shares_host_memory)
    for pair in all_pairs().values():
        verdicts.setdefault(pair.name, _guess(pair.note, room))
    return verdicts


def _guess(note: str, room: int) -> str:
    """For a pair that is not here, from any size in its line of models.txt."""
    gigabytes = re.search(r"(\d+(?:\.\d+)?) GB", note)
    if not gigabytes:
        return "not pulled"
    needed = SIZE_MARGIN * float(gigabytes[1]) * 1e9 + CACHE_BYTES
    return "not pulled; should fit" if needed < room else "not pulled; too large, or tight"

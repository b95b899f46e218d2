"""`doctor`."""

import re
from typing import Any

import click

from ... import files
from ...errors import EdgeError, InputError, ModelError
from ...files import size_text
from .. import options
from ..output import print_table, printable
from .check import check_device


@click.command()
@click.option(
    "--check", is_flag=True, help="Prove this device with a model: results, memory and speed. Takes two minutes."
)
@click.option("--json", "as_json", is_flag=True, help="Print the check as one JSON object, free of private paths.")
@options.loading_options
def doctor(check: bool, as_json: bool, **given: Any) -> None:
    """Report the build, the devices and which pairs fit, and how to mend what fails or is slow here."""
    loading, _ = options.split(given)
    if check:
        return check_device(loading, as_json)
    if loading or as_json:
        raise InputError("doctor takes a model's options, and --json, only with --check")
    _survey()


def _survey() -> None:
    import psutil

    from ... import machine
    from ...llama import build, runtime
    from ...llama.devices import diagnosis
    from ...llama.kernels.choose import plugged_in
    from ...models import fit
    from ...models.faults import faults
    from ...models.inventory import inventory
    from ...models.layout import sound_gpus, wanted_layout
    from ...models.pairs import all_pairs, own_list

    facts, gpus, free = diagnosis.gather(), runtime.gpus(), machine.available_memory()
    report = {
        "llama-cpp-python": runtime.VERSION,
        "Backends": ", ".join(facts.backends),
        "GPUs": "; ".join(f"{gpu.description}, {size_text(gpu.free)} of {size_text(gpu.total)} free" for gpu in gpus)
        or "none",
        "CPU": machine.cpu_name(),
        "CPU features": ", ".join(diagnosis.vector_features(facts)) or "none that speed llama.cpp up",
        "Built with": ", ".join(build.features_in(facts.build)),
        "Kernels": plugged_in(),
        "Threads": machine.default_threads(),
        "Memory": f"{size_text(free)} of {size_text(psutil.virtual_memory().total)} free",
        "Cache folder": files.cache_folder(),
        "Your pairs": own_list(),
    }
    print(printable("\n".join(f"{name:<17} {value}" for name, value in report.items())), end="\n\n")

    verdicts = {}
    for entry in (entry for entry in inventory([]) if entry.owner == "pair"):
        try:
            layout = wanted_layout(entry.headers)
            verdicts[entry.name] = fit.fit(layout, set(), free, sound_gpus(layout))[1] or "fits"
        except ModelError as error:
            verdicts[entry.name] = f"does not fit: {error}"
    room = free + sum(gpu.free for gpu in gpus if not gpu.shares_host_memory)
    for pair in all_pairs().values():
        size = re.search(r"(\d+(?:\.\d+)?) GB", pair.note)
        guess = "" if not size else "; should fit" if float(size[1]) * 1.1e9 + 2e9 < room else "; too large, or tight"
        verdicts.setdefault(pair.name, f"not pulled{guess}")
    print_table(["Pair", "In the memory that is free now"], verdicts.items(), left=2)

    failed = faults(plugged_in())
    problems = [f"{one.text} To mend it:\n  {one.command}" for one in (*failed, *diagnosis.traps(facts))]
    print("", *map(printable, problems or ["No problems found."]), sep="\n", flush=True)
    if failed:
        raise EdgeError("a check has failed on this machine")

"""`ksse audit`: test the paper's claims on any data config."""

from dataclasses import asdict, replace
from typing import Any

from ksse.cli.compose import build
from ksse.errors import InputError
from ksse.runs.run import Run
from ksse.storage import write_text
from ksse.torchrun import under_torchrun


def execute(config: dict[str, Any], run: Run) -> None:
    # Imported here, so that --help and a mistyped key do not wait for torch.
    from ksse.arrays import whole_number
    from ksse.audit.claims import Evidence, findings
    from ksse.audit.measurements import Trial
    from ksse.audit.table import audit_table
    from ksse.cli.commands.run import load_dataset
    from ksse.devices import choose_device
    from ksse.estimators.dense import choose_backend
    from ksse.runs.methods import BackboneClassifier
    from ksse.solver.backends import resolve_backend

    if under_torchrun():
        raise InputError("the audit runs in one process; start it without torchrun")
    first = whole_number(config["seed"], "seed", minimum=0)
    seeds = range(first, first + whole_number(config["seeds"], "seeds", minimum=2))
    planned, fft, surgery = (build(config[name]) for name in ("grid", "fft", "surgery"))
    device = config["device"]
    backend = resolve_backend(choose_backend(config["backend"], device))
    choose_device(device)  # a mistyped setting should cost no extraction

    measured = []
    for seed in seeds:
        with run.timed("features"):
            sets = load_dataset(config | {"seed": seed})
        run.check_data(sets.origin)
        grid = planned.fitted_to(len(sets.train.labels.unique()), len(sets.train))
        trial = Trial(sets, grid, fft, replace(surgery, seed=seed), seed, device, backend)
        measured.append(trial.measure(run))

    channels = sets.train.features.shape[1]
    own_hits = None
    if own := BackboneClassifier.of(sets, config["cache_dir"]):
        own_hits = own.predict_proba(sets.test.features).argmax(1) == sets.test.labels.numpy()
    parameters = _parameters(config["backbone"], channels)
    evidence = Evidence(measured, grid, channels, parameters, own_hits)
    notes = list(sets.notes)
    if sampled := trial.sampled_channel_count:
        notes.append(
            f"The FFT and sorting rows, and their controls, use {sampled:,} random channels of "
            f"{channels:,}, to save time."
        )
    audit = {
        "seeds": list(seeds),
        "classes": len(sets.class_names),
        "sizes": {split: len(getattr(sets, split)) for split in ("train", "val", "test")},
        "grid": asdict(grid),
        "notes": notes,
        "findings": [asdict(finding) for finding in findings(evidence)],
    }
    run.write_results({"audit": audit})
    write_text(run.path / "audit.md", audit_table(audit) + "\n")
    print(audit_table(audit))


def _parameters(backbone: dict[str, Any], channels: int) -> int | None:
    """A feature file names no backbone, so the configured one counts if its width is the data's."""
    from ksse.cli.inputs import build_backbone
    from ksse.data.network import create_network

    network: Any = create_network(
        replace(build_backbone(backbone), pretrained=False, weights_path=None)
    )
    if getattr(network, "head_hidden_size", getattr(network, "num_features", None)) != channels:
        return None
    return sum(parameter.numel() for parameter in network.parameters())

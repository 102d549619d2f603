"""`quantize` and `calibrate` as functions. Every check comes before any of the model runs."""

from __future__ import annotations

import hashlib
import json
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import click
import msgspec

from ... import NybbleError, __version__
from ...gpu.backend import Backend
from ...gpu.choice import open_backend
from ...models.checkpoint.json_file import read_json
from ...models.checkpoint.metadata import WeightMetadata
from ...models.checkpoint.model_files import licence_files, model_files, read_for_copy
from ...models.checkpoint.reader import open_weights
from ...models.checkpoint.source import resolve_model
from ...models.checkpoint.writer import quantization_config
from ...models.config import read_stored_config, refuse_adapter
from ...quant.weights import calibration, checkpoint, report, survey
from ...quant.weights.arrays import Arrays
from ...quant.weights.calibration import Calibration
from ...quant.weights.fitting import Residuals
from ...quant.weights.layerwise import STREAMS, Method, measure_layers, quantize_layers, quantize_tables
from ...quant.weights.mixed.sensitivity import PROBE_LENGTH, measure_costs, probe_bytes
from ...quant.weights.mixed.units import Allocation, Costs, config_section
from ...quant.weights.report import QuantizationReport
from ...quant.weights.stepper import Stepper
from ...quant.weights.streams import stream_width
from ...quant.weights.work_dir import WorkDir, claim, write
from ...server.engine.ipc.messages import DeviceName
from ...server.text.tokenizer.tokenizer import Tokenizer
from .budget import MixedBudget, PrecisionChooser
from .built_in import BUILT_IN_WINDOWS, built_in_text
from .machine import open_stepper, require_memory
from .windows import Sizes, first_windows, from_saved, from_text, trimmed, vocabulary_digest

log = logging.getLogger(__name__)

HELD_OUT, LENGTH = 4, 512
AS_GENERATOR = "This is an embedding model. The report compares predicted tokens, and not embeddings"


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """The flags that the two commands share. What is left as None is chosen to suit the device."""

    calib_dataset: str | None = None
    calib_samples: int | None = None
    calib_seqlen: int | None = None
    eval_samples: int | None = None
    batch_size: int | None = None
    device: DeviceName = "auto"


def calibrate(model: str, work_dir: Path, options: Options, backend: Backend | None = None) -> Path:
    """Returns the file that it wrote. `backend` stands in for the one that the options name."""
    with claim(work_dir) as work:
        run = _Run(model, options, backend)
        job = {"method": "calibrate"}
        run.prepare(work, job, streams=1, output_bytes=survey.statistics_bytes(run.config))
        if not work.is_ready:
            text = run.text
            with open_stepper(run.backend, run.config, run.weights, text.windows, run.batch) as stepper:
                statistics = measure_layers(stepper, run.weights, text.windows)
            measured = replace(text, weights=run.digest, statistics=statistics)
            write(work.draft / calibration.FILE, measured.encode())
        work.publish()
    return work_dir / calibration.FILE


def quantize(
    model: str,
    work_dir: Path,
    options: Options,
    *,
    method: Method = "awq",
    group_size: int | None = None,
    eval_text: Path | None = None,
    budget: MixedBudget | None = None,
    backend: Backend | None = None,
) -> QuantizationReport:
    """With no data named, it uses what `calibrate` left in the folder, or else the built-in text."""
    started = time.monotonic(), time.process_time()
    (budget := budget or MixedBudget()).check(method, group_size)
    if method == "smooth" and group_size is not None:
        raise NybbleError(
            "--method smooth has one scale for each output, and no groups: leave out --group-size"
        )
    with claim(work_dir, [calibration.FILE]) as work:
        work.require_way_out()
        if (saved := work.calibration) and _names_own_folder(options.calib_dataset, work_dir):
            options = replace(options, calib_dataset=str(saved))
        folder = _small_files(model)  # so that a wrong size is refused before the weights are fetched
        config, is_mixed = read_stored_config(folder), method == "mixed"
        group = None if method == "smooth" or is_mixed else survey.choose_group(config, group_size)
        if is_mixed and not Path(model).is_dir():  # a folder's own headers are about to be read
            PrecisionChooser(budget, folder, WeightMetadata(config, config.tied_embeddings))
        run = _Run(model, options, backend, calibrated=method != "rtn", eval_text=eval_text)
        chooser = PrecisionChooser(budget, run.folder, run.weights) if is_mixed else None
        copied = read_for_copy(run.folder, model_files(run.folder) | licence_files(run.folder))
        needed = survey.output_bytes(run.folder, run.config, run.weights, group)
        if chooser:
            needed = chooser.most_bytes + survey.naming_bytes(config)
        needed += sum(map(len, copied.values()))
        files = {name: _described(data) for name, data in copied.items() if name != "config.json"}
        job = {"method": method, "the group size": group} | (budget.described() if is_mixed else {})
        run.prepare(work, job | files, STREAMS[method], needed)
        if not work.is_ready:
            result = _quantize(run, work, copied, method, group, chooser, started)
            write(work.draft / report.FILE, msgspec.json.format(msgspec.json.encode(result)) + b"\n")
        if moved := work.publish():
            log.info("The calibration file holds your text, so it has moved out, to %s", moved)
        return msgspec.json.decode((work_dir / report.FILE).read_bytes(), type=QuantizationReport)


def _names_own_folder(name: str | None, work_dir: Path) -> bool:
    own = work_dir.resolve()
    return name is None or Path(name).expanduser().resolve() in (own, own / calibration.FILE)


def _described(*parts: bytes) -> str:
    return f"{hashlib.sha256(b''.join(parts)).hexdigest()[:16]} by its digest"


def _quantize(
    run: _Run,
    work: WorkDir,
    copied: dict[str, bytes],
    method: Method,
    group: int | None,
    chooser: PrecisionChooser | None,
    started: tuple[float, float],
) -> QuantizationReport:
    costs = chooser.saved_costs(run.digest) if chooser else None
    config, weights, text = run.config, run.weights, run.text
    held_out = text.held_out if run.eval_windows is None else run.eval_windows
    if chooser and not costs:
        costs = _measure_costs(run, work, chooser, text)
    allocation: Allocation = chooser.choose(costs) if chooser and costs else {}
    if allocation:
        work.settle(" ".join(map(report.label, allocation.values())))
    with open_stepper(run.backend, config, weights, held_out, run.batch) as stepper:
        streams = quantize_layers(stepper, weights, text, work, method, group or 0, allocation)
        if allocation:
            section = partial(config_section, config, allocation)
            tables = quantize_tables(stepper, weights, allocation, Residuals(*streams))
        else:
            section, tables = partial(quantization_config, config, 4 if group else 8, group), {}
        size = checkpoint.write_the_rest(work.draft, run.folder, copied, config, weights, section, tables)
        del streams, tables
        seconds, cpu_seconds = time.monotonic() - started[0], time.process_time() - started[1]
        quantized = open_weights(work.draft, read_stored_config(work.draft))
        accuracy = report.measure(stepper, weights, quantized, held_out)
    return QuantizationReport(
        nybble=__version__,
        method=method,
        group_size=group,
        device=stepper.device.description,
        calibration_text=text.source if len(text.windows) else None,
        calibration_windows=len(text.windows),
        held_out_text=click.format_filename(run.eval_text.name) if run.eval_text else text.source,
        original_bytes=checkpoint.tensor_bytes(run.folder),
        bytes=size,
        seconds=round(seconds, 1),
        cpu_seconds=round(cpu_seconds, 1),
        accuracy=accuracy,
        mixed=report.MixedReport.of(run.digest, allocation, costs) if costs else msgspec.UNSET,
    )


def _measure_costs(run: _Run, work: WorkDir, chooser: PrecisionChooser, text: Calibration) -> Costs:
    """On a device that takes a batch's tokens as whole windows, or as more of the probes' short ones."""
    length, probes = text.windows.shape[1], text.windows[:, :PROBE_LENGTH]
    batch = run.batch * -(-length // probes.shape[1])
    with open_stepper(run.backend, run.config, run.weights, probes, batch) as short:
        stepper = Stepper(short.device, short.arrays, run.weights, length, run.batch)
        return measure_costs(stepper, short, run.weights, chooser.units, text.windows, work)


def _small_files(model: str) -> Path:
    refuse_adapter(folder := resolve_model(model, weights=False))
    survey.refuse_quantized(folder)
    return folder


class _Run:
    """A model, a back end and calibration data, checked against each other."""

    def __init__(
        self,
        model: str,
        options: Options,
        backend: Backend | None,
        *,
        calibrated: bool = True,
        eval_text: Path | None = None,
    ) -> None:
        self.folder, self.eval_text = _small_files(model), eval_text
        self.config = config = read_stored_config(self.folder)
        self._settings = json.dumps(read_json(self.folder / "config.json"), sort_keys=True).encode()
        self._tokenizer = Tokenizer(self.folder, vocab_size=config.vocab_size, stop_ids=())
        self.backend = backend or open_backend(options.device)
        self._sizes, self._given = self._find_text(options, calibrated)
        if config.pooling:
            log.info(AS_GENERATOR)
        length, count = self._sizes.length, options.eval_samples or HELD_OUT
        self.eval_windows = first_windows(eval_text, self._tokenizer, count, length) if eval_text else None
        usual = max(1, self.backend.profile.calibration_tokens // length)
        self.batch = min(options.batch_size or usual, max(self._sizes.samples, count))
        self.weights, self.digest = open_weights(resolve_model(model), config), ""

    def prepare(self, work: WorkDir, job: Mapping[str, object], streams: int, output_bytes: int) -> None:
        """The last checks, and then the first change to the folder."""
        sizes = self._sizes
        residuals = 4 * streams * sizes.samples * sizes.length * stream_width(self.config)
        is_mixed, rows = job["method"] == "mixed", self.batch * sizes.length
        working = survey.working_bytes(self.config, rows, hessians=streams > 1, heads=1 + is_mixed)
        widest = max(inputs for layer in survey.layer_shapes(self.config) for _, inputs in layer)
        kept = min(4 * sizes.samples * sizes.length * widest, Arrays.kept_bytes) if streams > 1 else 0
        require_memory(
            self.backend, working, residuals + kept + is_mixed * probe_bytes(self.config, sizes.samples)
        )
        work.require_space(output_bytes + 2 * residuals)  # saved progress, and the draft that replaces it
        survey.scan(self.config, self.weights)
        tensors = survey.tensors_digest(self.folder)
        self.digest = hashlib.sha256(self._settings + tensors.encode()).hexdigest()
        self.text = given = self._given or built_in_text(self._tokenizer, sizes)
        if given.statistics and given.weights != self.digest:
            log.info("The saved statistics are not known to be this model's, so only the saved text is used")
            self.text = replace(given, statistics=[])
        described = {
            "nybble": __version__,
            "the vocabulary": _described(vocabulary_digest(self._tokenizer).encode()),
            "the model": _described(tensors.encode()),
            "config.json": _described(self._settings),
            "--eval-text": None if self.eval_windows is None else _described(self.eval_windows.tobytes()),
            "the use of saved statistics": bool(self.text.statistics),
            "--calib-samples": sizes.samples,
            "--calib-seqlen": sizes.length,
            "the count of held-out windows": sizes.held_out,
            "the text": f"{given.source} ({given.digest()[:16]})",
        }
        work.begin({**job, **described})

    def _find_text(self, options: Options, calibrated: bool) -> tuple[Sizes, Calibration | None]:
        name, context, saved = options.calib_dataset, self.config.context, None
        usual = Sizes(self.backend.profile.calibration_windows, HELD_OUT, min(LENGTH, context))
        if name is None:
            usual = Sizes(max(usual.samples, BUILT_IN_WINDOWS), usual.held_out, usual.length)
        else:
            path = Path(name).expanduser()
            path = path / calibration.FILE if (path / calibration.FILE).is_file() else path
            if path.suffix.lower() == ".safetensors":
                log.info("Using the calibration in %s", path)
                saved = from_saved(path, self._tokenizer, self.config)
                usual = Sizes(len(saved.windows), len(saved.held_out), saved.windows.shape[1])
        sizes = Sizes(
            (options.calib_samples or usual.samples) if calibrated else 0,
            0 if self.eval_text else options.eval_samples or usual.held_out,
            options.calib_seqlen or usual.length,
        )
        if sizes.length > context:
            raise NybbleError(f"--calib-seqlen is {sizes.length}, and the model takes at most {context}")
        if saved:
            return sizes, trimmed(path, saved, sizes)
        return sizes, None if name is None else from_text(name, self._tokenizer, sizes)

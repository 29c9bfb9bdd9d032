"""Runs one target under atheris: python -m fuzz TARGET [SECONDS | FINDING]"""

import faulthandler
import os
import resource
import shutil
import signal
import sys
import traceback
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["opweave", "opweave_server"]):
    from importlib import import_module
    from pkgutil import walk_packages

    import opweave.formats

    # Readers are imported on first use, which would be after the instrumenting.
    for reader in walk_packages(opweave.formats.__path__, "opweave.formats."):
        import_module(reader.name)
    from fuzz.samples import Sample, damaged
    from fuzz.targets import TARGETS

FINDINGS = Path("build/fuzz")
MOST_CPU_SECONDS, MOST_GROWTH_KB, MOST_ADDRESS_BYTES = 5, 3 << 19, 5 << 30


class Hang(BaseException):
    """Not an Exception, so that the code under test cannot take it for a bad file."""


def _interrupt(*_: object) -> None:
    raise Hang


def _peak_kb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Fuzzer:
    """An input is two bytes that pick a sample, and then what takes the place of its content."""

    def __init__(self, name: str, samples: list[Sample]) -> None:
        self._name, self._samples = name, samples
        self._seen: set[str] = set()

    def sample(self, data: bytes) -> Sample:
        return self._samples[int.from_bytes(data[:2]) % len(self._samples)]

    def consume(self, data: bytes) -> None:
        peak = _peak_kb()
        signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
        try:
            self.sample(data).consume(data[2:])
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        if _peak_kb() > peak + MOST_GROWTH_KB:
            raise MemoryError(f"it took {_peak_kb() - peak} kB")

    def record(self, data: bytes) -> None:
        """Keeps the first input for each place that fails, and goes on."""
        try:
            self.consume(data)
        except (Exception, Hang) as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = next((frame for frame in reversed(frames) if "/opweave" in frame.filename), frames[-1])
            place = f"{self._name}-{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
            # Time and memory are lost inside onnxruntime, so those are told apart by their sample.
            place += f"-{int.from_bytes(data[:2])}" * isinstance(error, Hang | MemoryError)
            if place not in self._seen:
                self._seen.add(place)
                (FINDINGS / place).write_bytes(data)
                print(f"FAULT {FINDINGS / place}: {self.sample(data).name}: {error!s:.200}", flush=True)


def _mutate(data: bytes, most: int, seed: int) -> bytes:
    random = Random(seed)
    content = damaged(data[2:], random) if random.random() < 0.7 else atheris.Mutate(data[2:], most - 2)
    return (data[:2] + content)[:most]


def main(name: str, how: str = "60") -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MOST_ADDRESS_BYTES, MOST_ADDRESS_BYTES))
    signal.signal(signal.SIGPROF, _interrupt)
    FINDINGS.mkdir(parents=True, exist_ok=True)
    # libFuzzer ends the process itself, so it is the next run that clears the folder.
    shutil.rmtree(folder := FINDINGS / "samples" / (name if how.isdecimal() else "replay"), ignore_errors=True)
    folder.mkdir(parents=True)
    samples = list(TARGETS[name](folder))
    fuzzer = Fuzzer(name, samples)
    if not how.isdecimal():
        faulthandler.enable()
        data = Path(how).read_bytes()
        print(fuzzer.sample(data).name, flush=True)
        return fuzzer.consume(data)
    corpus = folder / "corpus"
    corpus.mkdir()
    for index, sample in enumerate(samples):
        (corpus / str(index)).write_bytes(index.to_bytes(2) + sample.content)
    flags = [f"-max_total_time={how}", "-timeout=60", "-rss_limit_mb=6000", f"-artifact_prefix={FINDINGS}/{name}-"]
    atheris.Setup(
        [sys.argv[0], *flags, "-verbosity=0", "-print_final_stats=1", os.fspath(corpus)],
        fuzzer.record,
        custom_mutator=_mutate,
    )
    return atheris.Fuzz()


main(*sys.argv[1:])

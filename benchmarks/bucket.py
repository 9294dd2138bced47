"""Training from a bucket: the first batch of a huge packed corpus, the loader's speed, and the bytes that it fetches.

It starts the tests' S3 server on loopback, which needs rclone on PATH.
"""

import argparse
import io
import multiprocessing
import os
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import soundfile

from benchmarks.contenders import configure
from benchmarks.loader import NAMES, resident_bytes
from benchmarks.timing import machine
from mert_plugin.core.stores import store_at
from mert_plugin.data.generations import Generation, PackedLabels, publish, store_file
from mert_plugin.data.packs import TRACK, PackedSegment, PackWriter, write_index, write_labels
from mert_plugin.data.schedule import Position
from mert_plugin.dsp.augmentation import Corruption
from mert_plugin.dsp.synthesis import synthesise
from mert_plugin.encoders import family_of
from mert_plugin.tasks.pretraining import MertPretrainingTask
from mert_plugin.training.distributed import World
from mert_plugin.training.feed import Feed
from tests.s3 import NO_SERVER, find_rclone, serving

SEGMENT_SAMPLES, SEGMENTS_IN_TRACK = 30 * 24000, 19
TEACHER = PackedLabels("benchmark", NAMES, 320)


def write_packed(folder: Path, audio: np.ndarray, codec: str, tracks: int, tracks_in_pack: int) -> float:
    """Every segment holds `audio`, and all packs are links to one file. Returns the bytes that a sample takes."""
    store, content, pcm = store_at(folder), io.BytesIO(), (audio * 32767).astype(np.int16)
    soundfile.write(content, pcm, 24000, "PCM_16", format=codec)
    writer, lengths = PackWriter(store, folder), [SEGMENT_SAMPLES] * (SEGMENTS_IN_TRACK - 1) + [SEGMENT_SAMPLES // 2]
    soundfile.write(last := io.BytesIO(), pcm[: lengths[-1]], 24000, "PCM_16", format=codec)
    for track in range(tracks_in_pack):
        files = [content.getvalue()] * (SEGMENTS_IN_TRACK - 1) + [last.getvalue()]
        writer.add_track(PackedSegment(f"{track}/{n}.{codec}", *each) for n, each in enumerate(zip(files, lengths)))
    pack, lengths = writer.finish(), lengths * tracks_in_pack
    write_labels(store, pack, TEACHER, lengths, (np.ones((len(NAMES), TEACHER.count(n)), int) for n in lengths))
    packs = [pack._replace(id=f"{pack.id}-{number}") for number in range(-(-tracks // tracks_in_pack))]
    for other in packs:
        os.link(folder / pack.file, folder / other.file)
        os.link(folder / TEACHER.file(pack), folder / TEACHER.file(other))
    rows = np.zeros(tracks, TRACK)
    rows["pack"], place = np.divmod(np.arange(tracks), tracks_in_pack)
    rows["first"], rows["count"] = place * SEGMENTS_IN_TRACK, SEGMENTS_IN_TRACK
    rows["samples"], rows["last_samples"] = SEGMENT_SAMPLES, lengths[-1]
    dictionary = store_file(store, "".join(f"{code} 1\n" for code in range(1024)).encode())
    splits = {"train": write_index(store, rows), "valid": write_index(store, rows[:1])}
    files = {f"dict.{name}.txt": dictionary for name in NAMES}
    publish(store, Generation(0, 24000, packs, splits, 0, {"encodec": TEACHER}, files))
    return len(content.getvalue()) / SEGMENT_SAMPLES


def open_feed(data: str, labels: list[str], workers: int) -> Feed:
    """All that a run does with its data before the first batch."""
    overrides = [f"task.data='{data}'", f"task.labels=[{','.join(labels)}]", f"dataset.num_workers={workers}"]
    run = configure("MERT_95M", overrides)
    task = MertPretrainingTask(run.config["task"])
    task.corruption = Corruption.of(run.model, family_of(run.model, 24000).framing, run.task.label_rate)
    assert task.corpus.label_sets is not None
    task.corpus.check("train", clips=64)
    return Feed(run, World(), task, Position(), updates=0)


def first_batch(data: str) -> str:
    start, cpu = time.perf_counter(), time.process_time()
    with closing(open_feed(data, NAMES, workers=1)) as feed:
        feed.take()
        return (
            f"first batch after {time.perf_counter() - start:.1f} s ({time.process_time() - cpu:.1f} s of CPU); "
            f"the rank's peak, with its imports, is {resident_bytes('VmHWM') / 1e6:.0f} MB"
        )


def load(data: str, labels: list[str], seconds: float) -> tuple[float, float, int]:
    """Crops a second, the worker's CPU seconds for a crop, and the samples of all crops, those of the warm-up too."""
    with closing(open_feed(data, labels, workers=1)) as feed:
        samples = sum(batch.source.numel() for _ in range(3) for batch in feed.take().batches)
        (worker,) = psutil.Process().children()
        crops, cpu, start = 0, sum(worker.cpu_times()[:2]), time.perf_counter()
        while not crops or time.perf_counter() - start < seconds:
            for batch in feed.take().batches:
                crops, samples = crops + len(batch.source), samples + batch.source.numel()
        return crops / (time.perf_counter() - start), (sum(worker.cpu_times()[:2]) - cpu) / crops, samples


def _answer(pipe: Any, function: Any, *arguments: Any) -> None:
    pipe.send(function(*arguments))


def in_new_process(function: Any, *arguments: Any) -> Any:
    """It has no cache yet, and shares no interpreter with the proxy."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TMPDIR"] = scratch
        process = context.Process(target=_answer, args=(theirs, function, *arguments))
        process.start()
        theirs.close()
        answer = ours.recv()
        process.join()
    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tracks", type=int, default=1_000_000, help="of the huge corpus, 19 clips each; 0 skips it")
    parser.add_argument("--seconds", type=float, default=8, help="for each measure of speed; below 0 skips them")
    parser.add_argument("--delay-ms", type=float, default=50, help="added to each request")
    parser.add_argument("--codec", choices=("flac", "wav"), default="flac")
    parser.add_argument("--label-files", action="store_true", help="measure the speed with eight packed label sets")
    arguments = parser.parse_args()
    if find_rclone() is None:
        raise SystemExit(f"This benchmark {NO_SERVER}.")
    print(f"With {arguments.delay_ms:g} ms added to each request and no cache, on {machine()}")
    with tempfile.TemporaryDirectory() as scratch:
        bucket, labels = Path(scratch, "bucket"), NAMES if arguments.label_files else ["rq_0"]
        if tracks := arguments.tracks:
            write_packed(bucket / "huge", np.full(SEGMENT_SAMPLES, 0.1), "flac", tracks, min(tracks, 63))
        music = np.resize(synthesise(np.random.default_rng(0), 10), SEGMENT_SAMPLES)
        bytes_per_sample = write_packed(bucket / "music", music, arguments.codec, 1000, 4)
        with serving(Path(scratch)) as s3:
            os.environ.update(s3.environ)
            s3.proxy.delay_seconds = arguments.delay_ms / 1e3
            if tracks:
                print(f"{tracks * SEGMENTS_IN_TRACK:,} clips: {in_new_process(first_batch, 's3://bucket/huge')}")
            if arguments.seconds < 0:
                return
            disk, disk_cpu, _ = in_new_process(load, str(bucket / "music"), labels, arguments.seconds)
            s3.proxy.bytes_sent = 0
            server, server_cpu, samples = in_new_process(load, "s3://bucket/music", labels, arguments.seconds)
            print(f"One worker, from the disk:   {disk:6.0f} crops a second, {1e3 * disk_cpu:.2f} ms of CPU each")
            print(f"One worker, from the server: {server:6.0f} crops a second, {1e3 * server_cpu:.2f} ms of CPU each")
            fetched = s3.proxy.bytes_sent / (samples * bytes_per_sample)
            print(f"{server / disk:.0%} of the disk's speed; {fetched:.2f} × the bytes of the crops were fetched")


if __name__ == "__main__":
    main()

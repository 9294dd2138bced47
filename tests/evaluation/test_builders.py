"""On small copies of each set's layout. None of the sets is at hand."""

import json
import shutil

import pytest

from mert_plugin.evaluation.suites import read_suite
from mert_plugin.evaluation.table import read_table
from tests.helpers import mert


@pytest.fixture
def built(tmp_path, capsys):
    def build(name, files, *options):
        for path, text in files.items():
            (tmp_path / "set" / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "set" / path).write_text(text)
        status, printed = mert(capsys, "suite", name, tmp_path / "set", "--out", tmp_path / "out/suite.yaml", *options)
        assert status == 0, printed
        tables = [read_table(task) for task in read_suite(tmp_path / "out/suite.yaml")]
        return [list(zip((path.stem for path in t.audio), t.kind.texts, t.splits)) for t in tables]

    return build


def test_gtzan_has_only_the_fault_filtered_clips(built):
    files = {f"Data/genres/{genre}/{genre}.0000{n}.au": "" for genre in ("blues", "pop") for n in range(4)}
    for n, split in enumerate(("train", "valid", "test")):
        files[f"{split}_filtered.txt"] = f"blues/blues.0000{n}.wav\npop/pop.0000{n}.wav\n"
    (rows,) = built("gtzan", files)
    assert len(rows) == 6 and rows[0] == ("blues.00000", "blues", "train") and rows[5] == ("pop.00002", "pop", "test")


def test_giantsteps_trains_on_the_sure_keys_of_the_mtg_set(built):
    annotations = "ID\tMANUAL KEY\tC\n1\tD# minor\t2\n2\tC major\t1\n3\tC major / A minor\t2\n4\t-\t0\n5\tC major\t2\n"
    files = {f"giantsteps-mtg-key-dataset/audio/{n}.LOFI.mp3": "" for n in range(1, 6)}
    files |= {"giantsteps-mtg-key-dataset/annotations/annotations.txt": annotations}
    files |= {
        "giantsteps-key-dataset/annotations/key/9.LOFI.key": "Eb minor",
        "giantsteps-key-dataset/audio/9.LOFI.mp3": "",
    }
    assert built("giantsteps", files) == [
        [("1.LOFI", "Eb minor", "train"), ("5.LOFI", "C major", "train"), ("9.LOFI", "Eb minor", "test")]
    ]


def test_nsynth(built):
    files = {}
    for split in ("train", "valid", "test"):
        notes = {
            f"{family}_{split}-0{pitch}": {"instrument_family_str": family, "pitch": pitch, "instrument_str": split}
            for family, pitch in (("bass", 30), ("flute", 70))
        }
        files |= {f"nsynth-{split}/examples.json": json.dumps(notes)}
        files |= {f"nsynth-{split}/audio/{name}.wav": "" for name in notes}
    families, pitches = built("nsynth", files)
    assert (families[2], pitches[5]) == (("bass_valid-030", "bass", "valid"), ("flute_test-070", "70", "test"))


def test_magnatagatune_has_the_commonest_50_tags_and_splits_by_folder(built):
    tags = [f"tag {n}" for n in range(60)]
    lines = [["clip_id", *tags, "mp3_path"]]
    lines += [[n, *(int(t >= 10 and n < 3) for t in range(60)), f"{d}/song{n}-0-29.mp3"] for n, d in enumerate("0bcdf")]
    files = {f"mp3/{line[-1]}": "x" * (line[0] != 1) for line in lines[1:]}
    files["annotations_final.csv"] = "".join("\t".join(f'"{cell}"' for cell in line) + "\n" for line in lines)
    (rows,) = built("magnatagatune", files)
    assert [split for *_, split in rows] == ["train", "valid", "test", "test"]
    assert rows[0][1].split(";") == tags[10:] and rows[3][1] == ""


def test_emomusic_with_its_own_split_or_a_given_one(built, tmp_path):
    files = {
        "annotations/songs_info.csv": "song_id,file_name,Artist,Mediaeval 2013 set\n"
        "2,\t2.mp3,\t=A\t,development\n3,\t3.mp3,\tB,evaluation\n",
        "annotations/static_annotations.csv": "song_id,mean_arousal,std_arousal,mean_valence\n"
        "2,3.1,0.9,3\n3,3.5,1.8,3.3\n",
        "clips_45seconds/2.mp3": "",
        "clips_45seconds/3.mp3": "",
    }
    assert built("emomusic", files) == [[("2", "3 3.1", "train"), ("3", "3.3 3.5", "test")]]
    (tmp_path / "splits.csv").write_text("id,split\n2,test\n3,train\n")
    before = (tmp_path / "out/suite.csv").read_text()
    with pytest.raises(AssertionError, match="has other content"):
        built("emomusic", files, "--splits", tmp_path / "splits.csv")
    assert (tmp_path / "out/suite.csv").read_text() == before
    assert len(built("emomusic", files)[0]) == 2  # the same content again
    shutil.rmtree(tmp_path / "out")
    assert built("emomusic", files, "--splits", tmp_path / "splits.csv")[0][0] == ("2", "3 3.1", "test")

    shutil.rmtree(tmp_path / "out")
    (tmp_path / "splits.csv").write_text("id,subset\n0002,test\n3.mp3,train\n")
    assert [row[::2] for row in built("emomusic", files, "--splits", tmp_path / "splits.csv")[0]] == [
        ("2", "test"),
        ("3", "train"),
    ]
    (tmp_path / "splits.csv").write_text("id,split\n2,test\n7,train\n8,train\n")
    with pytest.raises(AssertionError, match=r"no audio for the id '7'.*\n.*no audio for the id '8'"):
        built("emomusic", files, "--splits", tmp_path / "splits.csv")


def test_what_is_missing_is_named_and_nothing_of_the_users_is_overwritten(tmp_path, capsys):
    status, printed = mert(capsys, "suite", "gtzan", tmp_path, "--out", tmp_path / "a.yaml")
    assert status == 2 and "There is no train_filtered.txt" in printed
    (tmp_path / "a.yaml").write_text("tasks: {}")
    assert "would be overwritten" in mert(capsys, "suite", "synthetic", tmp_path, "--out", tmp_path / "a.yaml")[1]

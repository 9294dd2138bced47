import dataclasses
import os
import random

import pytest
import torch
import yaml
from fairseq.dataclass.configs import FairseqConfig
from fairseq.dataclass.initialize import hydra_init
from hydra.experimental import compose, initialize_config_module
from omegaconf import OmegaConf

from mert_plugin.cli.hooks import CARRIER
from mert_plugin.config import support
from mert_plugin.config.paths import decode_path, path_override
from mert_plugin.config.presets import apply_overrides, find_preset, load_preset, preset_names
from mert_plugin.config.run import RunConfig
from mert_plugin.config.sections import FAIRSEQ_SECTIONS
from mert_plugin.core.errors import UserError
from mert_plugin.encoders.checkpoints.format import read_checkpoint
from mert_plugin.launch.plan import Request, make_plan
from mert_plugin.training.parts import Parts, fit_sections
from tests.helpers import shared


def through_hydra(name, *overrides):
    hydra_init(name)
    with initialize_config_module("fairseq.config"):
        return OmegaConf.to_container(compose(name, list(overrides)), resolve=True, enum_to_str=True)


def configure(preset, *overrides):
    return make_plan(Request(str(preset), overrides=overrides), {}, for_this_machine=False).run


@pytest.mark.parametrize("name", preset_names())
def test_hydra_and_the_launcher_resolve_both_names_alike(name):
    long_name = name.replace("MERT_", "MERT_RVQ-VAE_CQT_")
    composed = through_hydra(name)
    assert through_hydra(long_name) == composed and configure(long_name).config == configure(name).config
    composed["optimization"]["merge_batches"] = composed["task"].pop(CARRIER)["merge_batches"]
    for section, options in apply_overrides(load_preset(find_preset(name)).config, []).items():
        assert {key: composed[section][key] for key in options} == options


# The reference checkpoints follow the original's recipes, apart from these sizes and lengths.
SHRUNK = (
    *("conv_feature_layers", "encoder_layers", "encoder_embed_dim", "encoder_ffn_embed_dim", "encoder_attention_heads"),
    *("final_dim", "audio_cqt_bins", "data", "label_dir", "labels", "max_sample_size", "load_random_data_shard"),
    *("max_update", "lr", "update_freq"),
)


@pytest.mark.parametrize(("preset", "reference"), [("MERT_95M", "post_ln"), ("MERT_330M", "pre_ln")])
@pytest.mark.parametrize("section", ["task", "model", "criterion", "optimization"])
def test_a_preset_has_the_options_that_the_original_trained_with(preset, reference, section):
    original, ours = read_checkpoint(shared("reference") / reference / "checkpoint.pt").config, configure(preset)
    theirs = type(getattr(ours, section)).of(original[section])

    def compared(options):
        names = [name for name in vars(options) if name in original[section] and name not in SHRUNK]
        return {name: yaml.safe_load(str(getattr(options, name))) for name in names}

    assert compared(getattr(ours, section)) == compared(theirs)


@pytest.mark.parametrize("preset", ["MERT_95M", "MERT_330M"])
def test_the_schedule_peaks_after_its_warm_up_and_ends_at_zero_however_long_the_run(preset):
    run = configure(preset, "optimization.max_update=1000000")
    fit_sections(run.config, run.overridden)
    parts = Parts(run)
    scheduler = parts.scheduler(parts.optimizer([torch.nn.Parameter(torch.zeros(1))]))
    rates = [scheduler.step_update(update) for update in (run.warmup_updates, 999_999, 1_000_000)]
    assert rates[0] == pytest.approx(run.optimization.lr[0])
    assert rates[1] > rates[2] == 0


@pytest.mark.parametrize("parent", ["extends: MERT_330M", "defaults: [MERT_330M, _self_]"])
def test_a_file_wins_over_the_preset_that_it_extends(tmp_path, parent):
    (tmp_path / "first.yaml").write_text(f"\ufeff{parent}\r\noptimization:\r\n  lr: 1e-4\r\n")
    (tmp_path / "mine.yaml").write_text("extends: first.yaml\nmodel:\n  encoder_layers: 2\n")
    run = configure(tmp_path / "mine.yaml")
    assert (run.optimization.lr, run.model.encoder_layers, run.model.final_dim) == ([1e-4], 2, 128)
    assert run.task.run_dir == "runs/mine"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: MERT_96M", "Did you mean MERT_95M"),
        (
            "extends: MERT_95M\nmodel:\n  encoder_layer: 2",
            r"bad.yaml: model.encoder_layer is not.*model.encoder_layers",
        ),
        ("extends: MERT_95M\nmodel: [", "bad.yaml is not valid YAML"),
        ("extends: bad.yaml", "no config file|extends itself"),
        ("model:\n  dropout: 0.1", "is not a MERT config"),
        ("- 1", "must hold sections"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        configure(tmp_path / "bad.yaml")


def test_any_path_arrives_unchanged_through_hydra():
    rng = random.Random(0)
    pieces = [*" ,'\"$=\\{}[]()*:#%\n~é日", "${", "${env:HOME}", "???", "null", "%41", os.fsdecode(b"\xff")]
    for attempt in range(200):
        path = "/" + "".join(rng.choices(pieces, k=rng.randint(1, 6)))
        override = path_override("task.data", path)
        config = through_hydra("MERT_tiny", override) if attempt < 8 else apply_overrides({}, [override])
        assert str(decode_path(config["task"]["data"])) == path


def test_every_option_of_fairseq_is_classified():
    for section in ("common", "distributed_training", "dataset", "optimization", "checkpoint", "ema"):
        defaults = OmegaConf.to_container(OmegaConf.structured(FairseqConfig), resolve=False)[section]
        assert sorted(defaults) == sorted(set(support.known_options(section)) - {"merge_batches"})


@pytest.mark.parametrize("options", FAIRSEQ_SECTIONS)
def test_our_typed_sections_have_fairseqs_defaults(options):
    theirs = OmegaConf.to_container(OmegaConf.structured(FairseqConfig), enum_to_str=True)[options.SECTION]
    for field in dataclasses.fields(options):
        default = list(field.default) if isinstance(field.default, tuple) else field.default
        by_machine = field.name in ("merge_batches", "nprocs_per_node", "distributed_world_size")
        assert by_machine or theirs[field.name] == default or "${" in str(theirs[field.name]), field.name


def test_nested_aliases_are_refused_at_once_and_plain_ones_work(tmp_path):
    lines = ["a0: &a0 [x, x]", *(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 10))]
    for text in ("\n".join(lines), "a: &a [*a]"):
        (tmp_path / "huge.yaml").write_text(f"extends: MERT_tiny\n{text}")
        with pytest.raises(UserError, match=r"huge.yaml holds more than 10,000 values"):
            configure(tmp_path / "huge.yaml")
    (tmp_path / "fine.yaml").write_text("extends: MERT_tiny\nmodel:\n  dropout: &p 0.2\n  dropout_input: *p")
    assert configure(tmp_path / "fine.yaml").model.dropout_input == 0.2


def test_every_option_of_the_original_is_accepted_at_its_value():
    from fairseq.data import Dictionary

    for name in ("post_ln", "pre_ln"):
        with torch.serialization.safe_globals([Dictionary]):
            config = torch.load(shared("reference") / name / "checkpoint.pt")["cfg"]
        for section in ("task", "model", "criterion", "optimizer"):
            assert set(config[section]) <= set(support.known_options(section))
        config["common"]["user_dir"] = "mert_plugin"
        assert dataclasses.asdict(RunConfig.of(config).model)["audio_cqt_bins"] == 42


def test_every_fixed_option_is_refused_by_name_at_another_value():
    for section, options in support.FIXED.items():
        for name in options:
            with pytest.raises(UserError, match=f"{section}.{name}=7 is not supported"):
                support.refuse_unsupported({section: {name: 7}})

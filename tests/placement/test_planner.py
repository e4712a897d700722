"""Plans for the real models' shapes, on machines that are only described."""

import json
from dataclasses import replace
from functools import cache

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.cli.plan import command
from halfbyte.errors import DeviceError
from halfbyte.options import Options
from halfbyte.placement.cards import Card
from halfbyte.placement.estimate import decode_speed, typical_bandwidths
from halfbyte.placement.hardware import Hardware
from halfbyte.placement.planner import make_plan
from halfbyte.placement.published import published_weights
from halfbyte.runtime import plan_for
from halfbyte.sizes import GIB, MIB


@cache
def shaped(name):
    return published_weights(f"gpt-oss:{name}")


def machine(vram=0, ram=64):
    cards = (Card("card", "NVIDIA", int(vram * GIB), int(vram * GIB)),) if vram else ()
    return Hardware(int(ram * GIB), 8, cards=cards)


def plan(name, vram=0, ram=64, **options):
    return make_plan(shaped(name), machine(vram, ram), Options(**options))


def attempt(*arguments, **options):
    try:
        return plan(*arguments, **options)
    except DeviceError as error:
        assert "\n" not in str(error) and "iB of" in str(error)
        return None


models = st.sampled_from(["20b", "120b"])
vrams, rams = st.just(0) | st.floats(1, 30) | st.floats(30, 100), st.floats(1, 130)
wishes = st.fixed_dictionaries(
    {},
    optional={
        "ctx_size": st.sampled_from([0, 1, 100, 5000, 32768, 131072]),
        "ubatch_size": st.sampled_from([1, 64, 4096]),
        "batch_size": st.sampled_from([8, 2048]),
        "parallel": st.sampled_from([1, 64]),
        "cache_type_k": st.just("q8_0"),
        "gpu_layers": st.sampled_from([0, 10, 99]),
        "cpu_moe": st.booleans(),
        "n_cpu_moe": st.integers(0, 40),
        "fit": st.booleans(),
        "fit_ctx": st.sampled_from([512, 20000]),
        "fit_target": st.sampled_from([0, 3000]),
        "expert_cache": st.sampled_from([0, 1, 50 * MIB, 2 * GIB, 200 * GIB]),
    },
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(models, vrams, rams, wishes)
def test_a_plan_fits_holds_every_weight_and_keeps_what_was_asked(name, vram, ram, wishes):
    if not (made := attempt(name, vram, ram, **wishes)):
        return
    weights, options, capacity = shaped(name), Options(**wishes), made.capacity
    assert made.gpu_bytes <= max(0, vram * GIB - options.fit_target * MIB * options.fit)
    assert made.ram_bytes <= ram * GIB
    assert all(part.nbytes > 0 for part in made.parts)
    homes = [part for part in made.parts if part.name.startswith(("attention", "embedding", "experts"))]
    homes += [part for part in made.parts if (part.name, part.place) == ("expert cache", "ram")]
    assert sum(part.nbytes for part in homes) == weights.nbytes

    if options.ctx_size is not None or not options.fit:
        assert made.ctx_size == (options.ctx_size or 131072)
    else:
        assert options.fit_ctx <= made.ctx_size <= 131072
    assert capacity.pages[0] * 64 >= made.ctx_size and capacity.key_type == options.cache_type_k
    assert capacity.tokens <= (options.batch_size or made.ctx_size)
    if options.ubatch_size:
        assert capacity.tokens == min(options.ubatch_size, options.batch_size or 1e9, made.ctx_size)
    assert (made.card is not None) == bool(vram and options.gpu_layers != 0)
    if made.card and options.cpu_moe:
        assert len(made.split.layers) == weights.config.layers
        assert made.cached_experts * weights.layers[0].experts.each[0].nbytes <= (options.expert_cache or 0)
    if made.split and made.split.ram_slots:
        assert made.split.ram_slots >= weights.config.experts
        assert "disk" in " ".join(made.summary())
    assert 0 < decode_speed(weights, made, typical_bandwidths(made.card)) < 2000


@settings(max_examples=100, deadline=None, derandomize=True)
@given(models, vrams, rams, wishes, st.floats(1, 2), st.floats(1, 2))
def test_more_memory_never_turns_a_plan_into_an_error(name, vram, ram, wishes, more_vram, more_ram):
    if attempt(name, vram, ram, **wishes):
        assert attempt(name, vram * more_vram, ram * more_ram, **wishes)


def test_the_120b_on_a_small_card():
    made = plan("120b", 80, gpu_memory="6GiB", ctx_size=32768)
    assert 6 * GIB - 13 * MIB < made.gpu_bytes <= 6 * GIB  # no margin comes off --gpu-memory
    assert made.split.layers == tuple(range(36)) and not made.split.ram_slots
    assert made.capacity.tokens == 16384 and made.cached_experts > 130


def test_cmoe_has_no_cache_and_says_what_one_would_gain():
    made = plan("120b", 24, cpu_moe=True, n_cpu_moe=3, ctx_size=4096)
    assert made.gpu_bytes <= 3 * GIB and not made.cached_experts and len(made.split.layers) == 36
    (advice,) = made.notes
    size = advice.split("--expert-cache ")[1].split()[0]
    assert plan("120b", 24, cpu_moe=True, ctx_size=4096, expert_cache=size).cached_experts > 1000


def test_the_context_shrinks_before_experts_leave_the_card():
    assert plan("20b", 24).ctx_size == 131072
    smaller = plan("20b", 14)
    assert not smaller.split and 4096 < smaller.ctx_size < 131072 and "-c sets it" in smaller.notes[0]
    assert plan("20b", 14, ctx_size=0).split


def test_whole_layers_go_on_the_card_when_ram_is_a_little_short():
    made = plan("120b", 24, 48)
    assert 20 < len(made.split.layers) < 36 and not made.split.ram_slots and made.cached_experts


def test_a_model_larger_than_ram_is_paged_with_or_without_a_card():
    for made in (plan("120b", 0, 24), plan("120b", 6, 24), plan("20b", 0, 8)):
        assert made.split.ram_slots > 200 and made.bytes_in("disk")
    assert not plan("20b", 0, 13).split


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({"n_cpu_moe": 3}, [0, 1, 2]),
        ({"n_cpu_moe": 3, "gpu_layers": 99}, [0, 1, 2]),
        ({"n_cpu_moe": 0}, []),
        ({"gpu_layers": 25}, []),
        ({"gpu_layers": 23}, [0, 1]),
        ({"override_tensor": "exps=CPU"}, range(24)),
        ({"override_tensor": r"\.(6|1[01])\.ffn_(up|down)_exps.=CPU"}, [6, 10, 11]),
        ({"override_tensor": r"blk\.\d\.=CUDA0,exps=CPU"}, range(10, 24)),
        ({"override_tensor": r"blk\.[12]\d\.=CUDA0", "cpu_moe": True}, range(10)),
    ],
)
def test_llama_servers_flags_place_the_same_experts(options, layers):
    split = plan("20b", 24, **options).split
    assert list(split.layers if split else []) == list(layers)


@pytest.mark.parametrize(
    ("vram", "ram", "options", "words"),
    [
        (8, 64, {"gpu_layers": 99}, "leave out -ngl"),
        (8, 64, {"fit": False}, "--fit on"),
        (4, 64, {"ctx_size": 0}, "lower -c"),
        (8, 64, {"expert_cache": "9GiB"}, "lower --expert-cache"),
        (2, 64, {}, "--device cpu"),
        (0, 2, {}, "of RAM"),
        (0, 64, {"device": "gpu"}, "no NVIDIA or AMD card"),
    ],
)
def test_what_cannot_fit_says_what_to_change(vram, ram, options, words):
    with pytest.raises(DeviceError, match=words):
        plan("20b", vram, ram, **options)


def test_a_card_is_never_passed_over_in_silence():
    weights, broken = shaped("20b"), replace(machine(), cards=(Card("RTX", problem="no driver; install it"),))
    with pytest.raises(DeviceError, match=r"RTX: no driver; install it.*--device cpu"):
        make_plan(weights, broken, Options())
    assert make_plan(weights, broken, Options(device="cpu")).device == "cpu"
    plain = make_plan(weights, replace(machine(24), gpu_extra=False), Options())
    assert plain.device == "cpu" and ".[gpu]" in plain.notes[0]


def test_the_command_plans_for_a_machine_that_is_only_described(tiny_gguf):
    flags = [str(tiny_gguf), "--gpu-memory", "500GiB", "--ram", "2TiB", "-cmoe", "-c", "4096", "-t", "1"]
    fields = json.loads(CliRunner().invoke(command, [*flags, "-o", "json"], catch_exceptions=False).stdout)
    assert (fields["ctx_size"], fields["cpu_moe_layers"], fields["ram_budget"]) == (
        4096,
        [0, 1, 2, 3],
        2 << 40,
    )
    assert fields["gpu_bytes"] == sum(part["nbytes"] for part in fields["parts"] if part["place"] == "gpu")
    table = CliRunner().invoke(command, flags, catch_exceptions=False).stdout
    assert table.count("[#") == 2 and "tokens a second" in table


def test_a_model_that_is_not_downloaded_gets_the_plan_that_its_file_would(tmp_path, monkeypatch):
    from tools import standin

    standin.write(tmp_path / "hollow.gguf", standin.SHAPES["120b"], hollow=True)
    monkeypatch.setattr("halfbyte.formats.find.copies", list)
    for options in (
        Options(gpu_memory="6GiB", ram="64GiB"),
        Options(gpu_memory="48GB", ram="64GiB", tensor_parallel=2),
    ):
        assert plan_for("gpt-oss:120b", options)[1] == plan_for(tmp_path / "hollow.gguf", options)[1]

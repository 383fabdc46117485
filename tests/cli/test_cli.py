"""The `keysieve` command."""

import functools
import json
import re
import resource
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import keysieve as ks
from keysieve.cli.main import app
from keysieve.testing.presets import PRESETS, decode_kernels
from tests.helpers import REAL_LAYER


def keysieve(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def figures(device, *arguments):
    result = keysieve("run", "--json", *arguments, *([] if device.startswith("cuda") else ["--cpu"]))
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def trace(folder, metadata=None, convert=lambda tensor: tensor, **changes):
    shapes = {"index_q": (5, 4, 128), "index_weights": (5, 4), "index_k": (70, 128)}
    shapes |= {"q": (5, 4, 16), "k": (70, 2, 16), "v": (70, 2, 16)}
    torch.manual_seed(1)
    tensors = {name: torch.randn(shape, device="cpu").bfloat16().float() for name, shape in shapes.items()} | changes
    save_file(
        {name: convert(value) for name, value in tensors.items() if value is not None},
        folder / "layer.safetensors",
        metadata,
    )
    return folder / "layer.safetensors"


@pytest.mark.parametrize("model", ["deepseek-v3.2", "glm-5", "deepseek-v4", "minimax-m3"])
@pytest.mark.slow
def test_each_preset_runs_and_agrees_with_the_reference(real_device, model):
    on_gpu = real_device.startswith("cuda")
    for context in (9, 131072 if on_gpu else 2200):
        found = figures(real_device, "--model", model, "--context", context, "--batch", 2)
        assert found["passed"]
        assert 0 < found["attention_error"] < 6e-3
        assert found["kernels"]["decode select"].startswith("keysieve_topk (CUDA)" if on_gpu else "PyTorch")
        assert len(found["microseconds"]) == 6


def test_the_block_preset_saves_the_positions_of_its_blocks(tmp_path):
    figures("cpu", "--model", "minimax-m3", "--context", 3000, "--save", tmp_path / "results")
    last = load_file(tmp_path / "results")["positions"][-1]
    assert last[15 * 128 :].tolist() == [*range(2944, 2992), *[-1] * 80]
    assert (last[: 15 * 128].view(15, 128) % 128 == torch.arange(128)).all()
    assert (last[: 15 * 128].diff() > 0).all()


@pytest.mark.parametrize("model", PRESETS)
def test_a_preset_names_its_kernels(kernels, model):
    names = decode_kernels(model, 131072, torch.empty(0).device)
    blocks, kv = (
        kernels.endswith("portable") and model in some for some in (["minimax-m3"], ["minimax-m3", "qwen3.8"])
    )
    wanted = ["Triton" if blocks else "CUDA", "CUDA", "Triton" if kv else "CUDA"]
    assert [re.search(r"\((\w+)\)", names[stage])[1] for stage in ("score", "select", "attend")] == wanted
    assert names["reduce"] in ("merge_kernel (Triton)", "CUDA, within a cluster")


def test_run_needs_no_arguments():
    result = keysieve("run")
    assert result.exit_code == 0
    for part in ("deepseek-v3.2", "Device:", "Kernels", "decode attend and reduce", "relative error of attention"):
        assert part in result.stdout


@pytest.mark.parametrize(
    ("model", "operation", "spoil"),
    [
        ("deepseek-v3.2", "sparse_attention", lambda state: state.out.mul_(1.02)),
        ("minimax-m3", "block_attention", lambda state: state.out.mul_(1.02)),
        ("minimax-m3", "select_blocks", lambda blocks: blocks[..., 1].fill_(0)),
    ],
)
def test_a_wrong_result_fails_the_run(monkeypatch, model, operation, spoil):
    right = getattr(ks, operation)
    monkeypatch.setattr(ks, operation, functools.wraps(right)(lambda *args, **more: spoil(right(*args, **more))))
    result = keysieve("run", "--model", model, "--context", 64, "--cpu")
    assert result.exit_code == 1
    assert "too far from the reference" in result.stderr


@pytest.mark.skipif(not REAL_LAYER, reason="set KEYSIEVE_TEST_TRACE to the SmolLM2 layer's file")
@pytest.mark.parametrize(("k", "mass", "error"), [(2048, 0.987, 0.021), (512, 0.945, 0.073)])
def test_the_real_layer(real_device, k, mass, error):
    found = figures(real_device, REAL_LAYER, "--k", k)
    assert (round(found["mass_kept"], 3), round(found["dense_error"], 3)) == (mass, error)


def test_selecting_every_key_is_dense_attention(real_device, tmp_path):
    found = figures(real_device, trace(tmp_path, {"scale": "0.3"}), "--k", 70)
    assert found["mass_kept"] == pytest.approx(1.0)
    assert found["dense_error"] < 6e-3


@pytest.mark.parametrize("convert", [torch.Tensor.half, torch.Tensor.bfloat16, lambda tensor: tensor[None]])
def test_other_dtypes_and_a_batch_axis(tmp_path, convert):
    wanted = figures("cpu", trace(tmp_path), "--k", 16)["mass_kept"]
    assert figures("cpu", trace(tmp_path, convert=convert), "--k", 16)["mass_kept"] == pytest.approx(wanted, abs=1e-4)


def test_plot_and_save(tmp_path):
    narrow = {"index_q": torch.randn(5, 4, 48), "index_k": torch.randn(70, 48)}
    figures("cpu", trace(tmp_path, **narrow), "--k", 68, "--plot", tmp_path / "a.png", "--save", tmp_path / "results")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    saved = load_file(tmp_path / "results")
    assert {name: tuple(value.shape) for name, value in saved.items()} == {
        "positions": (5, 68),
        "out": (5, 4, 16),
        "lse": (5, 4),
    }
    assert saved["positions"][0].tolist() == [*range(66), -1, -1]


def refusal(*arguments):
    result = keysieve("run", *arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    return result.stderr


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"index_k": None, "v": None}, "no tensor named index_k, v"),
        ({"q": torch.zeros(5, 64)}, "q has shape [5, 64]; it takes a non-empty [queries, heads, dim]"),
        ({"q": torch.zeros(2, 5, 4, 16)}, "q has shape [2, 5, 4, 16]"),
        ({"k": torch.zeros(69, 2, 16)}, "k has shape [69, 2, 16], so keys = 69, but index_k has 70"),
        ({"q": torch.zeros(5, 3, 16)}, "q has 3 heads"),
        ({"v": torch.zeros(70, 2, 512)}, "v has value dim = 512; it takes at most 256"),
        ({"dense_out": torch.zeros(5, 4, 8)}, "dense_out has shape [5, 4, 8]"),
        ({"v": torch.zeros(70, 2, 16).long()}, "v has dtype torch.int64"),
        ({"index_weights": torch.full((5, 4), torch.nan)}, "index_weights holds NaN"),
        ({"metadata": {"scale": "1e39"}}, "the scale '1e39'"),
        ({"q": torch.ones(5, 4, 576), "k": torch.ones(70, 1, 576), "v": torch.zeros(70, 1, 512)}, "v = k[..., :512]"),
        ({"metadata": {"scale": "0,125"}}, "the scale '0,125'"),
    ],
)
def test_a_misshapen_file_gets_one_line(tmp_path, changes, cause):
    assert cause in refusal(trace(tmp_path, **changes))


def test_short_requests_count_as_the_whole_pages_that_they_take():
    assert "--context is too large" in refusal("--context", 9, "--batch", 100_000_000)


def test_a_missing_or_truncated_file_gets_one_line(tmp_path):
    assert "no such file" in refusal(tmp_path / "absent")
    assert "folder" in refusal(tmp_path)
    path = trace(tmp_path)
    for size in (20000, 100, 3, 0):
        path.write_bytes(path.read_bytes()[:size])
        assert "truncated" in refusal(path)


def test_bad_options_get_one_line_and_overwrite_nothing(tmp_path):
    path = trace(tmp_path)
    before = path.read_bytes()
    assert "the input file" in refusal(path, "--save", path)
    assert "a folder that exists" in refusal(path, "--save", tmp_path / "absent" / "results")
    assert "ends in .png" in refusal(path, "--plot", path)
    assert "size a preset" in refusal(path, "--context", 100)
    assert "goes with a FILE" in refusal("--k", 5)
    assert "it takes deepseek-v3.2, glm-5, deepseek-v4" in refusal("--model", "gpt")
    assert path.read_bytes() == before


def test_only_earlier_output_is_replaced(tmp_path):
    path, notes, results = trace(tmp_path), tmp_path / "notes", tmp_path / "results"
    notes.write_text("mine")
    picture = shutil.copy(path, tmp_path / "layer.png")
    before = path.read_bytes()
    for flag, target in (("--save", path), ("--save", notes), ("--plot", picture)):
        assert "holds other data" in refusal(flag, target)
    assert "can be written" in refusal("--save", notes / "results")
    assert (path.read_bytes(), notes.read_text()) == (before, "mine")
    (tmp_path / "link").symlink_to(results)
    for k, target in ((4, results), (8, tmp_path / "link")):
        figures("cpu", path, "--k", k, "--save", target)
        assert load_file(results)["positions"].shape == (5, k)


@pytest.mark.parametrize(("flag", "name"), [("--save", "results"), ("--plot", "picture.png")])
def test_a_write_that_fails_half_way_leaves_the_earlier_file(tmp_path, flag, name):
    arguments = (trace(tmp_path), "--cpu", flag, tmp_path / name)
    assert keysieve("run", *arguments).exit_code == 0
    before, limits = (tmp_path / name).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        result = keysieve("run", *arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result.exit_code, "File too large" in result.stderr) == (2, True)
    assert (tmp_path / name).read_bytes() == before
    assert {path.name for path in tmp_path.iterdir()} == {name, "layer.safetensors"}


def test_the_scale_is_shown_with_its_source(tmp_path):
    misspelt = keysieve("run", trace(tmp_path, {"scael": "0.3"})).stdout
    assert "Scale: 0.25 (1 / sqrt(16), as the metadata has no scale, only scael)" in misspelt
    assert "Scale: 0.3 (from the metadata)" in keysieve("run", trace(tmp_path, {"scale": "0.3"})).stdout
    assert figures("cpu", trace(tmp_path))["scale"] == 0.25


def test_a_figure_that_is_nan_is_null_and_fails_the_run(tmp_path):
    huge = {"q": torch.full((5, 4, 16), 1e30), "k": torch.full((70, 2, 16), 1e30)}
    result = keysieve("run", "--json", "--cpu", trace(tmp_path, **huge))
    found = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (result.exit_code, found["passed"], found["mass_kept"]) == (1, False, None)


@pytest.mark.parametrize("dim", [576, 512])
def test_a_trace_of_latents(real_device, tmp_path, dim):
    keys = torch.randn(70, 1, dim).bfloat16()
    latents = {"q": torch.randn(5, 4, dim).bfloat16(), "k": keys, "v": keys[..., :512].clone()}
    assert figures(real_device, trace(tmp_path, **latents), "--k", 70)["dense_error"] < 6e-3


def test_an_ascii_terminal_gets_plain_text(tmp_path):
    path, ascii_only = trace(tmp_path).rename(tmp_path / "é"), CliRunner(charset="ascii")
    for arguments, part in (
        (["run", str(path)], "\\xe9: 5 queries"),
        (["run", "--context", "9"], " x 9"),
        (["info"], ""),
    ):
        result = ascii_only.invoke(app, arguments, catch_exceptions=False)
        assert (result.exit_code, part in result.stdout, result.stdout_bytes.isascii()) == (0, True, True)


def test_info():
    result = keysieve("info")
    assert result.exit_code == 0
    for part in (ks.__version__, torch.__version__, "Device", "select"):
        assert part in result.stdout


@pytest.mark.parametrize(
    ("gpu", "parts"),
    [
        ("sm_80", ["108 SMs", "keysieve_token_score (CUDA)", "it needs WGMMA", "which sm_80 lacks"]),
        ("sm_90", ["132 SMs", "keysieve_attention (CUDA)"]),
    ],
)
def test_info_about_a_gpu_that_is_not_here(gpu, parts):
    result = keysieve("info", "--gpu", gpu)
    assert result.exit_code == 0
    for part in parts:
        assert part in " ".join(result.stdout.split())


def test_info_refuses_a_name_that_is_no_architecture():
    result = keysieve("info", "--gpu", "h100")
    assert result.exit_code != 0
    assert "--gpu is 'h100'; it takes an architecture's name" in result.stderr

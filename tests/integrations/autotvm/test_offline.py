"""An unmodified TVM 0.19 builds from the cache that `tophub sync` has filled."""

from tests.support.servers import Server, free_port

UNTUNED = {
    "shape": [1, 5, 9, 9],
    "layers": [["conv2d", [7, 5, 1, 1], {}]],
    "target": "cuda -arch=sm_61",
}


def test_an_untuned_cuda_convolution_needs_no_network_once_the_cache_is_filled(
    tvm019, data, tmp_path
):
    folder, dead = tmp_path / "tvm", f"http://127.0.0.1:{free_port()}/tophub"
    lines = (data / "tophub/cuda_v0.10.log").read_bytes().splitlines(keepends=True)

    def build():
        return tvm019("build_from_cache", **UNTUNED, folder=folder, location=dead)

    assert build() == {"error": "URLError"}
    with Server(tmp_path / "server", "--no-starter", closed_reads=True) as closed:
        closed.cli("sync", "--offline", "--folder", folder)
        assert build() == {"error": None, "loaded": 0}
        closed.upload("cuda", b"".join(lines[:30]), version="v0.10").raise_for_status()
        assert closed.cli("sync", "--folder", folder).returncode == 0
    report = build()
    assert report["error"] is None and report["loaded"] > 0

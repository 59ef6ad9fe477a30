import pytest

from moe_kernels.cutlass.stock import TileConfig, tile_configs, tiles


@pytest.mark.parametrize(
    ("capability", "arches"),
    [
        ((7, 5), set()),
        ((8, 0), {80}),
        ((8, 9), {80}),
        ((9, 0), {80, 90}),
        ((10, 0), {80, 100}),
        ((12, 0), {80}),
    ],
)
def test_each_chip_lists_its_kernels_and_their_defaults(capability, arches):
    configs = tile_configs(capability)
    assert {config.arch for config in configs} == arches
    assert all(tiles.default_config(arch) in configs for arch in arches)


def test_ada_has_less_shared_memory_than_an_a100():
    assert set(tile_configs((8, 9))) < set(tile_configs((8, 0)))


@pytest.mark.parametrize(
    ("config", "capability", "limit"),
    [
        (TileConfig(90, (128, 128, 64), stages=4), (8, 9), "needs compute capability 9.0, not 8.9"),
        (TileConfig(80, (128, 128, 32), stages=4), (7, 5), "8.0 or later, not 7.5"),
        (TileConfig(80, (96, 128, 32), stages=4), (8, 0), "M and N must be among"),
        (TileConfig(90, (128, 128, 32), stages=4), (9, 0), "K must be among"),
        (TileConfig(80, (128, 128, 32), stages=4, cluster=(2, 1)), (9, 0), "only the sm_90 kernel"),
        (TileConfig(90, (128, 128, 64), stages=4, cluster=(3, 1)), (9, 0), "must be 1 or 2"),
        (TileConfig(80, (128, 128, 32), stages=2), (8, 0), "3 to 8 stages, not 2"),
        (TileConfig(90, (128, 128, 64)), (9, 0), "2 to 8 stages, not None"),
        (TileConfig(90, (64, 128, 64), stages=4), (9, 0), "use pingpong"),
        (TileConfig(90, (128, 256, 64), stages=3, pingpong=True), (9, 0), "256 accumulator registers"),
        (TileConfig(80, (128, 256, 64), stages=3), (8, 9), "148480 bytes of shared memory"),
        (TileConfig(100, (128, 128, 64), stages=4), (10, 0), "chooses its own stages"),
        (TileConfig(100, (256, 128, 64)), (10, 0), "M must be 128"),
    ],
)
def test_an_illegal_config_names_its_limit(config, capability, limit):
    assert limit in tiles.broken_limit(config, capability)


@pytest.mark.parametrize(
    "fields", [{"arch": 70}, {"tile": (128, 128)}, {"tile": "128"}, {"stages": 4.0}, {"cluster": (1.0, 1)}]
)
def test_a_config_holds_only_integers(fields):
    with pytest.raises(ValueError, match=f"{next(iter(fields))}: expected"):
        TileConfig(**{"arch": 80, "tile": (128, 128, 32)} | fields)

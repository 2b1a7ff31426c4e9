"""`clbench list`."""

from clbench.config import plugins


def test_each_plugin_has_one_line_and_settings_come_only_with_a_name(cli):
    listing = cli("list").out
    names = [name for kind in ("scenario", "strategy") for name in plugins.names(kind)]
    listed = [line.split()[0] for line in listing.splitlines() if line.startswith(" ")]
    assert sorted(listed) == sorted(names)
    assert listing.startswith("Scenarios\n")
    assert "xdg.gated" not in listing
    assert "xdg.gated" in cli("list xdg").out
    assert all(text in cli("list pmnist100").out for text in ("3906", "si.c=0.035"))

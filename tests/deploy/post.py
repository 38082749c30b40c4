"""A study over files, in which each member has a folder of its own and a courier goes between."""

import shutil
from contextlib import suppress

import pytest
from deploy.consortium import weights
from toy import save_npz, vectors

import unskew
from unskew import deploy

SIMULATOR = {"executor": "clients", "threads": 1, "workers": 1, "device": "cpu"}
SHARE = ["moments", "extractor", "statistics", "control", "prototypes"]

quiet = pytest.mark.filterwarnings("ignore:The method asks for no")


class Study:
    def __init__(self, root, data=None, classes=(), names="abc", **settings):
        self.root, self.folder = root, root / "study"
        self.data = data or vectors((60, 70, 80))
        root.mkdir(exist_ok=True)
        if isinstance(self.data, dict):
            save_npz(root / "data", self.data)
        self.source = root / "data" if isinstance(self.data, dict) else self.data
        self.names, self.settings = list(names), {"diagnostics": False} | settings
        options = {"sites": self.names, "transport": "files", "classes": classes}
        kits = deploy.init(self.folder, **options, **self.settings)
        self.kits = {name: shutil.move(kit, root / name) for name, kit in kits.items()}
        self.commands = dict.fromkeys(self.names, 0)

    def site(self, name, **options):
        self.commands[name] += 1
        given = {"share": SHARE, "min_count": 1, "ledger": self.root / f"ledger-{name}"} | options
        return deploy.take_part(self.kits[name], self.source, device="cpu", **given)

    def coordinator(self, **options):
        return deploy.coordinate(self.folder, **options)

    def carry_up(self, name):
        shutil.copytree(
            self.kits[name] / "mailbox",
            self.folder / "mailbox",
            ignore=shutil.ignore_patterns("to-*"),
            dirs_exist_ok=True,
        )

    def carry_down(self, name):
        (self.kits[name] / "mailbox").mkdir(exist_ok=True)
        for file in self.folder.glob(f"mailbox/to-{name}.*"):
            shutil.copy(file, self.kits[name] / "mailbox")

    def trip(self, min_count=1, **options):
        """Returns whether everyone is done."""
        remaining = []
        for name in self.names:
            self.carry_down(name)
            remaining.append(self.site(name, min_count=min_count, **options).remaining)
            with suppress(FileNotFoundError):
                self.carry_up(name)
        return not any([*remaining, self.coordinator(**options).remaining])

    def share_keys(self):
        for name in self.names:
            shutil.copy(self.folder / "keys.toml", self.kits[name])

    def run(self, **options):
        assert any(self.trip(**options) for _ in range(15))
        return self

    def weights(self):
        return weights(self.folder / "run", [kit / "run" for kit in self.kits.values()])

    def simulated(self, **changes):
        settings = self.settings | SIMULATOR | changes
        out = unskew.train(
            self.source, out=self.root / "simulated", overwrite=True, **settings
        ).path
        return weights(out, [out])

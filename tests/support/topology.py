"""Made-up sysfs, configfs and /dev trees, in the kernel's layout."""

import shutil


def _fill(directory, **files):
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (directory / name).write_text(f"{text}\n")
    return directory


class Host:
    def __init__(self, root, *, stream_driver=True):
        self.sysfs, self.configfs, self.dev = (
            _fill(root / name) for name in ("sys", "config", "dev")
        )
        self.roots = {"sysfs": self.sysfs, "configfs": self.configfs, "dev": self.dev}
        self.environment = {
            f"AIOTBRDMA_{name.upper()}": str(path) for name, path in self.roots.items()
        }
        self._bus = self.sysfs / "bus" / "thunderbolt" / "devices"
        self.streams = self.configfs / "thunderbolt" / "stream"
        if stream_driver:
            _fill(self.streams)

    def _device(self, parent, name, kind, **files):
        directory = _fill(parent / name, uevent=f"DEVTYPE=thunderbolt_{kind}", **files)
        (_fill(self._bus) / name).symlink_to(directory)
        return directory

    def add_controller(self, number, id, *, pci=("0x1022", "0x158d"), iommu=1, firmware=False):
        parent = _fill(self.sysfs / "devices" / f"pci{number}", vendor=pci[0], device=pci[1])
        domain = self._device(
            parent, f"domain{number}", "domain", security="user", iommu_dma_protection=iommu
        )
        router = self._device(domain, f"{number}-0", "device", unique_id=id, generation=4)
        if not firmware:
            _fill(router / "usb4_port1")
        return parent

    def add_dock(self, name):
        self._device(self._router(name), name, "device", device_name="a dock")

    def _router(self, name):
        return (self._bus / f"{name.split('-')[0]}-0").resolve()

    def add_cable(
        self,
        name,
        peer_id,
        *,
        services=("network", "stream"),
        speed=20,
        lanes=2,
        peer="hostb",
        interface=None,
    ):
        link = {
            f"{way}_{what}": value
            for way in ("rx", "tx")
            for what, value in (("speed", f"{speed}.0 Gb/s"), ("lanes", lanes))
        }
        host = self._device(
            self._router(name),
            name,
            "xdomain",
            unique_id=peer_id,
            device_name=peer,
            maxhopid=19,
            **link,
        )
        for number, key in enumerate(services):
            service = self._device(host, f"{name}.{number}", "service", key=key)
            if key == "network" and interface:
                _fill(service / "net" / interface)

    def add_stream(self, service, name, index, hopid=9, device=None):
        _fill(
            self.streams / service / name,
            index=index,
            in_hopid=hopid,
            out_hopid=hopid,
            ring_size=256,
            busy_poll=0,
        )
        if device:
            (self.dev / f"tbstream{index}").symlink_to(device)

    def remove_stream(self, service, name, index):
        shutil.rmtree(self.streams / service / name)
        (self.dev / f"tbstream{index}").unlink()

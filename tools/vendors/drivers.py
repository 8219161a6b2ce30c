"""Other vendors' real Vulkan drivers, on a machine that has none of their GPUs.

Mesa's drivers run over its stubs of the kernel's interface (drm-shim). They report a chip's true
features and compile with its true compiler, but run nothing, so results mean nothing. SwiftShader
does run kernels, on the CPU. All are unpacked from Debian's packages; nothing is installed.
"""

import fcntl
import getpass
import json
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from . import HOME

DRIVERS = HOME / "drivers"
LIBRARIES = Path("mesa/usr/lib/x86_64-linux-gnu")
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
BACKPORTS = "trixie-backports"  # the newest Mesa for Debian 13


@dataclass(frozen=True)
class Chip:
    title: str
    driver: str
    stub: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    """They tell the stub which chip to pose as."""

    @property
    def runs(self) -> bool:
        """Whether kernels are run, and not only compiled."""
        return self.stub is None

    def run(self, arguments: list[str], **options) -> subprocess.CompletedProcess:
        """Runs this Python with this chip as `vulkan:0`. The options are `subprocess.run`'s.

        The processes that it starts in turn have the chip only if it `runs`.
        """
        install()
        command = [sys.executable, *arguments]
        given = options.pop("env", None)
        environment = {
            **(os.environ if given is None else given),
            **self.variables,
            "PUMICE_DEVICE": "vulkan:0",
            "VK_DRIVER_FILES": str(DRIVERS / f"{self.driver}.json"),
            "MESA_SHADER_CACHE_DISABLE": "true",
        }
        if self.runs:
            folders = environment.get("LD_LIBRARY_PATH"), str(DRIVERS / "swiftshader")
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        else:
            # Mesa needs the libc that it was built for, and only that libc's own loader loads it.
            libraries = DRIVERS / LIBRARIES
            stub = libraries / f"lib{self.stub}_noop_drm_shim.so"
            loader = libraries / "ld-linux-x86-64.so.2"
            command = [loader, "--library-path", libraries, "--preload", stub, *command]
        return subprocess.run(command, env=environment, **options)


def _amd(name, title):
    return f"amd:{name}", Chip(title, "radeon", "amdgpu", {"AMDGPU_GPU_ID": name})


def _intel(name, title):
    return f"intel:{name}", Chip(title, "intel", "intel", {"INTEL_STUB_GPU_PLATFORM": name})


def _adreno(name):
    return f"adreno:{name}", Chip(f"Adreno {name}", "freedreno", "freedreno", {"FD_GPU_ID": name})


CHIPS: dict[str, Chip] = dict(
    [
        _amd("polaris10", "GCN4 (RX 580)"),
        _amd("vega10", "GCN5 (RX Vega)"),
        _amd("vega20", "GCN5 (Radeon VII)"),
        _amd("renoir", "GCN5 (Ryzen 4000's Vega)"),
        _amd("navi10", "RDNA1 (RX 5700)"),
        _amd("navi21", "RDNA2 (RX 6800)"),
        _amd("vangogh", "RDNA2 (Steam Deck)"),
        _amd("raphael_mendocino", "RDNA2 (Ryzen 7000's graphics)"),
        _amd("navi31", "RDNA3 (RX 7900)"),
        _amd("phoenix", "RDNA3 (Radeon 780M)"),
        _amd("strix1", "RDNA3.5 (Radeon 890M)"),
        _amd("gfx1201", "RDNA4 (RX 9070)"),
        _intel("skl", "HD 530"),
        _intel("icl", "Iris Plus"),
        _intel("tgl", "Iris Xe"),
        _intel("adl", "UHD 770"),
        _intel("dg2", "Arc A770"),
        _intel("mtl", "Meteor Lake"),
        _intel("arl", "Arrow Lake"),
        _intel("lnl", "Lunar Lake"),
        _intel("bmg", "Battlemage"),
        _intel("ptl", "Panther Lake"),
        *map(_adreno, ("630", "660", "740", "750", "830")),
        ("apple", Chip("Apple M1", "asahi", "asahi")),
        ("swiftshader", Chip("SwiftShader", "swiftshader")),
    ]
)


def install() -> None:
    """Unpacks the drivers, unless that is done. Several processes may call it at once."""
    if DRIVERS.exists():
        return
    _check_machine()
    HOME.mkdir(exist_ok=True)
    with open(HOME / "drivers.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if DRIVERS.exists():
            return
        print(f"Unpacking Mesa and SwiftShader into {DRIVERS}", file=sys.stderr, flush=True)
        # The folder gets its name last, so an interrupted attempt leaves only this one.
        work = HOME / "drivers.unfinished"
        shutil.rmtree(work, ignore_errors=True)
        drivers = work / "drivers"
        drivers.mkdir(parents=True)
        apt = _Apt(work / "apt")
        _unpack_mesa(apt, drivers)
        _build_intel_stub(apt, drivers, work / "source")
        _unpack_swiftshader(apt, drivers, work / "chromium")
        drivers.rename(DRIVERS)
        shutil.rmtree(work)


def _check_machine():
    needs = {
        "x86-64 Linux": (sys.platform, platform.machine()) == ("linux", "x86_64"),
        **{tool: shutil.which(tool) for tool in ("apt-get", "dpkg-deb", "gcc", "tar", "xz")},
        "the package debian-archive-keyring": KEYRING.exists(),
    }
    if missing := [need for need, met in needs.items() if not met]:
        raise RuntimeError(
            "Other vendors' drivers are unpacked from Debian's packages, on Debian 12 or later. "
            f"This machine lacks {', '.join(missing)}."
        )


def _call(*command, **options):
    """Returns the command's output, which is shown only if it fails."""
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, **options)
    if result.returncode:
        raise RuntimeError(f"`{' '.join(words)}` failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def _mirror():
    """The one that this machine takes Debian's packages from."""
    listed = _call("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    for address in listed.split():
        if address.endswith("/debian/"):
            return address
    raise RuntimeError("Other vendors' drivers need a Debian mirror among apt's sources.")


class _Apt:
    """apt-get with lists of its own, which believes that nothing is installed."""

    def __init__(self, folder):
        self.folder = folder
        for name in ("lists/partial", "archives/partial", "empty"):
            (folder / name).mkdir(parents=True)
        (folder / "status").touch()
        origin = f"[arch=amd64 signed-by={KEYRING}] {_mirror()}"
        lines = [f"deb {origin} {suite} main" for suite in ("bookworm", "trixie", BACKPORTS)]
        lines.append(f"deb-src {origin} {BACKPORTS} main")
        (folder / "sources.list").write_text("\n".join(lines) + "\n")
        # Read after the machine's own settings, whose proxies we need and whose hooks we do not.
        (folder / "apt.conf").write_text(f"""
            #clear APT::Update;
            Dir::Etc {{ SourceList "{folder}/sources.list"; SourceParts "{folder}/empty"; }};
            Dir::State "{folder}";
            Dir::State::status "{folder}/status";
            Dir::Cache "{folder}";
            APT::Sandbox::User "{getpass.getuser()}";
            Acquire {{ Languages "none"; Retries "3"; }};
        """)
        self.get("update", "--error-on=any")

    def get(self, *arguments):
        """Whatever it downloads lands in `archives`."""
        command = "apt-get", "--config-file", self.folder / "apt.conf", "--quiet", "--yes"
        _call(*command, *arguments, cwd=self.folder / "archives")

    def unpack(self, target, *arguments):
        self.get(*arguments)
        for package in self.folder.glob("archives/*.deb"):
            _call("dpkg-deb", "--extract", package, target)
            package.unlink()


def _register(drivers, name, library):
    """Writes the manifest by which Vulkan's loader finds a driver, relative to itself."""
    driver = {"api_version": "1.3.0", "library_path": f"./{library}"}
    manifest = {"file_format_version": "1.0.1", "ICD": driver}
    (drivers / f"{name}.json").write_text(json.dumps(manifest))


def _unpack_mesa(apt, drivers):
    packages = "mesa-vulkan-drivers", "mesa-drm-shim", "libvulkan1", "libdrm-dev"
    options = "--download-only", "--no-install-recommends", "--target-release", BACKPORTS
    apt.unpack(drivers / "mesa", "install", *options, *packages)
    for name in {chip.driver for chip in CHIPS.values() if chip.stub}:
        _register(drivers, name, LIBRARIES / f"libvulkan_{name}.so")


def _unpack_swiftshader(apt, drivers, chromium):
    """Debian 12's build loads under the machine's own libc, and so in child processes too."""
    apt.unpack(chromium, "download", "chromium-common/bookworm")
    (drivers / "swiftshader").mkdir()
    for name in ("libvk_swiftshader.so", "libvulkan.so.1"):
        shutil.move(chromium / "usr/lib/chromium" / name, drivers / "swiftshader")
    _register(drivers, "swiftshader", "swiftshader/libvk_swiftshader.so")


# What Meson would work out for Intel's stub. Configuring Mesa needs far more packages.
_STUB_SOURCES = {
    "src/intel/tools": "intel_noop_drm_shim",
    "src/intel/dev": "intel_debug intel_device_info intel_hwconfig i915/intel_device_info",
    "src/drm-shim": "device drm_shim",
    "src/c11/impl": "threads_posix",
    "src/util": "anon_file futex hash_table log os_file os_misc ralloc set simple_mtx u_call_once"
    " u_debug u_process vma",
    "made": "intel/dev/intel_wa no_json",
}
_STUB_HEADERS = "include src src/intel src/intel/dev made made/intel made/intel/dev"
_STUB_MACROS = """
    _GNU_SOURCE NDEBUG PACKAGE_VERSION="" USE_GCC_ATOMIC_BUILTINS HAVE_ENDIAN_H HAVE_LIBDRM
    HAVE_FUNC_ATTRIBUTE_ALIAS HAVE_FUNC_ATTRIBUTE_PACKED HAVE_FUNC_ATTRIBUTE_VISIBILITY
    HAVE_LINUX_FUTEX_H HAVE_MEMFD_CREATE HAVE_PTHREAD HAVE_SECURE_GETENV HAVE_STRUCT_TIMESPEC
    HAVE_SYSCONF
"""


def _generate_intel_tables(apt, source):
    apt.unpack(source / "mako", "download", "python3-mako/trixie", "python3-markupsafe/trixie")
    environment = os.environ | {"PYTHONPATH": str(source / "mako/usr/lib/python3/dist-packages")}
    scripts, made = source / "src/intel/dev", source / "made/intel/dev"
    made.mkdir(parents=True)
    for script, *arguments in (
        ("gen_wa_helpers.py", scripts / "mesa_defs.json", "intel_wa.h", "intel_wa.c"),
        ("intel_device_info_gen_h.py", "intel_device_info_gen.h"),
    ):
        _call(sys.executable, scripts / script, *arguments, cwd=made, env=environment)
    (source / "made/git_sha1.h").write_text('#define MESA_GIT_SHA1 ""\n')
    # Reading a chip's description from a file needs a JSON parser, and we name chips instead.
    (source / "made/no_json.c").write_text("int intel_device_info_from_json() { return 0; }\n")


def _build_intel_stub(apt, drivers, source):
    """Debian packages all of Mesa's stubs but this one."""
    apt.get("source", "--download-only", "--target-release", BACKPORTS, "mesa")
    (archive,) = apt.folder.glob("archives/mesa_*.orig.tar.xz")
    source.mkdir()
    _call("tar", "--extract", "--file", archive, "--strip-components=1", cwd=source)
    _generate_intel_tables(apt, source)
    headers, libraries = drivers / "mesa/usr/include", drivers / LIBRARIES
    _call(
        *("gcc", "-O1", "-w", "-shared", "-fPIC", "-pthread"),
        # These drop the functions that the stub never calls, and with them their dependencies.
        *("-fvisibility=hidden", "-ffunction-sections", "-Wl,--gc-sections,--no-undefined"),
        *(f"-D{macro}" for macro in _STUB_MACROS.split()),
        *(f"-I{folder}" for folder in (*_STUB_HEADERS.split(), headers, headers / "libdrm")),
        *(f"{at}/{name}.c" for at, names in _STUB_SOURCES.items() for name in names.split()),
        *(libraries / "libdrm.so.2", "-ldl", "-lm"),
        "-Wl,--allow-shlib-undefined",  # libdrm refers to a newer libc than the machine's
        *("-o", libraries / "libintel_noop_drm_shim.so"),
        cwd=source,
    )

"""Loads a real camera's GenICam description, with memory in place of the camera's registers.

The description supplies the names, types, formulas and locks. The values that firmware would supply
(ranges and feature availability) are written through a second node map in which all registers are
writable.
"""

import gzip
import re
from pathlib import Path
from xml.etree import ElementTree

from genicam import genapi

DESCRIPTION_DIRECTORY = Path(__file__).parents[2].parent / "shared/data/cameras"
_REGISTER_TAGS = "IntReg", "MaskedIntReg", "FloatReg", "StructReg"
_BLOCK_SIZE = 1 << 49  # larger than the 48-bit addresses of IIDC-derived cameras


class MemoryPort(genapi.AbstractPort):
    def __init__(self):
        super().__init__()
        self.bytes = {}
        self.fill = {}
        self.locks = {}

    def read(self, address, length):
        if locking_block := self.locks.get(address // _BLOCK_SIZE):
            locked = any(
                byte
                for byte_address, byte in self.bytes.items()
                if byte_address // _BLOCK_SIZE == locking_block
            )
            return bytes([0xFF * locked] * length)
        fill = self.fill.get(address // _BLOCK_SIZE, 0)
        return bytes(self.bytes.get(address + i, fill) for i in range(length))

    def write(self, address, data):
        self.bytes.update(enumerate(data, address))

    def get_access_mode(self):
        return genapi.EAccessMode.RW

    def is_open(self):
        return True


class DescribedCamera:
    def __init__(self, file):
        text = gzip.decompress(file.read_bytes()).decode(errors="replace")
        text = text[text.index("<RegisterDescription") :]
        namespace = re.search(r'xmlns="[^"]*"', text)[0]
        root = ElementTree.fromstring(text.replace(namespace, ""))
        self._elements = {
            element.get("Name"): element
            for element in root.iter()
            if element.get("Name") and element.tag not in ("pVariable", "EnumEntry")
        }
        self._memory = MemoryPort()
        self._blocks = {}
        self._remap_registers(root)
        self._make_all_available(root)
        text = ElementTree.tostring(root, "unicode").replace(" ", f" {namespace} ", 1)
        self.nodes = self._load_node_map(text)
        self._firmware = self._load_node_map(re.sub("AccessMode>[RW]O<", "AccessMode>RW<", text))
        self._clear_locks(root)
        self._initialize_registers()

    def _initialize_registers(self):
        """Initializes a 2048 x 1536 sensor with size increments of 16 and exposure increments of 35
        µs."""
        self.set_register("TimeBase_ns_ValueFao", 1000)
        self.set_register("FrameRateNumerator_Val", 1e6)
        for name in "Hunit_Reg", "Vunit_Reg", "Hposunit_Reg", "Vposunit_Reg":
            self.set_register(name, 16)
        for size, offset, pixels in ("Width", "OffsetX", 2048), ("Height", "OffsetY", 1536):
            for name in f"RegMax{size}", f"Reg{size}Max", f"{size}Max_Reg":
                self.set_register(name, pixels)
            self.set_range(size, 16, pixels, 16)
            self.set_range(offset, 0, pixels - 16, 16)
            self.set_register(size, pixels)
        for name in "ExposureTime", "ExposureTimeAbs", "ExposureTimeRaw":
            self.set_range(name, 35, 700_000, 35)
        self.set_register("ExposureAbsMinInq_Reg", 35e-6)
        self.set_register("ExposureAbsMaxInq_Reg", 0.7)
        for name in "GainCtrl_Reg", "ExposureCtrl_Reg", "AcqFrameRateEnCtrlVal_Reg":
            self.set_register(name, 0x03000000)  # enabled, in automatic mode
        self.set_range("GainRaw", 300, 850)
        self.set_range("Gain", 0, 65_000, 0.1)
        self.set_register("GainAbsMaxInq_Reg", 24)
        self.set_range("AcquisitionFrameRate", 1, 80)
        self.set_range("AcquisitionFrameRateAbs", 12_500, 1_000_000)  # as a period in µs
        self.set_register("FrameTime_Min", 12_500)
        self.set_register("FrameTime_Max", 1_000_000)
        self.nodes.PixelFormat.value = "Mono8"

    def _load_node_map(self, text):
        nodes = genapi.NodeMap()
        nodes.load_xml_from_string(text)
        for name, element in self._elements.items():
            if element.tag == "Port" and not any(child.tag.endswith("ID") for child in element):
                nodes.connect(self._memory, name)
        return nodes

    def _remap_registers(self, root):
        """Moves each register to its own address block, because all base addresses read as 0."""
        registers = [element for element in root.iter() if element.tag in _REGISTER_TAGS]
        for block, register in enumerate(registers, 1):
            address = ElementTree.Element("Address")
            address.text = hex(block * _BLOCK_SIZE)
            tags = [child.tag for child in register]
            register.insert(tags.index("pLength" if "pLength" in tags else "Length"), address)
            for element in register, *register.iter("StructEntry"):
                self._blocks[element.get("Name")] = block, register.findtext("AccessMode")

    def _find_source_registers(self, name):
        """Returns the names of the registers from which the node `name` gets its value."""
        if name in self._blocks:
            return [name]
        tags = "pValue", "pValueIndexed", "pValueDefault", "pVariable"
        links = [link for link in self._elements[name] if link.tag in tags]
        return [source for link in links for source in self._find_source_registers(link.text)]

    def _make_all_available(self, root):
        for link in *root.iter("pIsImplemented"), *root.iter("pIsAvailable"):
            for source in self._find_source_registers(link.text):
                block, access = self._blocks[source]
                if access in ("RO", None):
                    self._memory.fill[block] = 0xFF

    def _clear_locks(self, root):
        """Clears lock bits that share a register with the availability bits, which are all set."""
        for source in {
            register
            for link in root.iter("pIsLocked")
            for register in self._find_source_registers(link.text)
        }:
            if source.endswith("Locked") and self._blocks[source][0] in self._memory.fill:
                self.set_register(source, 0)

    def set_register(self, name, value):
        """Writes `value` to the register behind the node `name`, if that node exists."""
        if name in self._elements:
            node = self._firmware.get_node(source := self._find_source_registers(name)[-1])
            node.value = value if isinstance(node, genapi.IFloat) else int(value)
            self.nodes.get_node(source).node.invalidate_node()

    def lock_while(self, lock, register):
        """Makes the register `lock` read as set while `register` is nonzero, as firmware does."""
        self._memory.locks[self._blocks[lock][0]] = self._blocks[register][0]

    def set_range(self, name, minimum, maximum, step=1):
        """Sets the range and increment of the feature `name`, in the unit of its registers."""
        while name in self._elements:
            element = self._elements[name]
            for tag, value in ("pMin", minimum), ("pMax", maximum), ("pInc", step):
                if (limit := element.findtext(tag)) and len(
                    self._find_source_registers(limit)
                ) == 1:
                    self.set_register(limit, value)
            name = element.findtext("pValue")

"""PIR, the JSON program of Paddle 3, as the blocks of an older program. Each of its values becomes a variable."""

import json
from typing import Any

from opweave.dialects.paddle.schema import DTYPES, SCHEMAS
from opweave.errors import ModelError
from opweave.formats.flatbuffer import DamageError
from opweave.formats.paddle.pir_ops import IMPLIED, form_of
from opweave.formats.paddle.program import TENSOR, Block, Op, Program, Variable

_CODES = {dtype.name: code for code, dtype in DTYPES.items()}
_TYPES = {f"0.t_{dtype.kind.replace('u', 'ui')}{8 * dtype.itemsize}": dtype for dtype in DTYPES.values()}
_TYPES["0.t_bool"] = DTYPES[0]
_SPECIAL_NUMBERS = {"NaN": float("nan"), "INF": float("inf"), "-INF": float("-inf")}


def read_program(content: bytes) -> Program:
    try:
        document = json.loads(content)
        if document.get("base_code", {}).get("magic") != "pir":
            raise ModelError("it is JSON, but not a Paddle program")
        reader = _Reader()
        reader.read(document["program"]["regions"][0], reader.program.blocks[0])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamageError(f"its JSON is not a whole program: {error}") from error
    return reader.program


def _attribute(entry: dict[str, Any]) -> Any:
    kind = entry["#"]
    if "VD" in entry:
        return _SPECIAL_NUMBERS[entry["VD"]]
    value = entry.get("D")
    if kind == "0.a_array":
        return list(map(_attribute, entry["D"]))
    if kind == "1.a_scalar":
        return entry["D"][-1]
    if kind == "1.a_dtype":
        return _CODES.get(entry["D"], -1 if entry["D"].startswith(("Undefined", "undefined")) else 99)
    return value


def _variable(result: dict[str, Any], persistable: bool = False) -> Variable:
    described = result.get("TT", {})
    if described.get("#") != "0.t_dtensor":
        return Variable()
    return Variable(TENSOR, _TYPES.get(described["D"][0]["#"]), described["D"][1], persistable=persistable)


class _Reader:
    """Builds a Program from the regions of a PIR document."""

    def __init__(self) -> None:
        self.program = Program([Block()], version=3000000)
        self._names: dict[int, list[str]] = {0: []}
        """The variables of each value: several for a vector, and none for an absent input."""
        self._constants: dict[str, Any] = {}

    def read(self, region: dict[str, Any], block: Block) -> list[str]:
        """Fills the block, and returns the variables that it yields."""
        for entry in region["blocks"][0]["ops"]:
            if entry["#"] == "p":
                name = entry["A"][3]
                self._names[entry["O"]["%"]] = [name]
                block.variables[name] = _variable(entry["O"], persistable=True)
                continue
            kind, inputs = entry["#"].partition(".")[2], [self._names[value["%"]] for value in entry.get("I", ())]
            if kind == "yield":
                return [name for names in inputs for name in names]
            attributes = {item["N"]: _attribute(item["AT"]) for item in entry.get("A", ())}
            results = [self._declare(result, block) for result in entry.get("O", ())]
            ids = [result["%"] for result in entry.get("O", ())]
            if entry["#"] in ("0.combine", "0.split", "0.slice"):
                parts = [[name] for name in inputs[0]][attributes.get("index", 0) :]
                joined = [name for names in inputs for name in names]
                self._names.update(zip(ids, [joined] if kind == "combine" else parts, strict=False))
            elif kind in ("data", "feed"):
                name = attributes["name"]
                self._names[ids[0]], block.variables[name] = [name], _variable(entry["O"][0])
                block.ops.append(Op("feed", {}, {"Out": [name]}))
            elif kind in ("fetch", "shadow_output"):
                name = attributes.get("name") or attributes["output_name"]
                block.ops.append(Op("fetch", {"X": inputs[0]}, {}, attributes | {"as": name}))
            elif kind in ("if", "while"):
                build = self._if if kind == "if" else self._while
                build(entry["regions"], block, [name for (name,) in inputs], [name for (name,) in results])
            elif kind == "array_write_":
                block.ops.append(Op("write_to_array", {"X": inputs[1], "I": inputs[2]}, {"Out": inputs[0]}))
                self._names[ids[0]] = inputs[0]
            elif kind == "assign_out_":
                block.ops += _assignments([*results[0], *inputs[1]], inputs[0] * 2)
            else:
                block.ops.append(self._op(kind.removesuffix("_"), inputs, results, attributes))
        return []

    def _declare(self, result: dict[str, Any], block: Block) -> list[str]:
        name, described = f"%{result['%']}", result.get("TT", {})
        if described.get("#") == "0.t_vec":
            made = {f"{name}.{index}": _variable({"TT": part}) for index, part in enumerate(described["D"])}
        else:
            made = {name: _variable(result)}
        block.variables.update(made)
        self._names[result["%"]] = list(made)
        return list(made)

    def _op(self, kind: str, inputs: list[list[str]], results: list[list[str]], attributes: dict[str, Any]) -> Op:
        form = form_of(kind)
        if kind in ("full", "full_int_array"):
            self._constants[results[0][0]] = attributes["value"]
        if kind == "full_int_array":
            attributes["shape"] = [len(attributes["value"])]
        if form.type not in SCHEMAS and form.type != "read_from_array":
            return Op(
                kind,
                {"X": [name for names in inputs for name in names]},
                {str(n): names for n, names in enumerate(results)},
            )
        renamed = {form.renamed.get(name, name): value for name, value in attributes.items()}
        op = Op(form.type, {}, dict(zip(form.results, results, strict=False)), renamed | IMPLIED.get(kind, {}))
        for entry, names in zip(form.inputs, inputs, strict=False):
            slot, _, attribute = entry.partition("=")
            if attribute and len(names) == 1 and names[0] in self._constants:
                op.attributes[attribute] = _whole(self._constants[names[0]], attribute)
            elif slot != "-":
                op.inputs[slot] = names
        return op

    def _nested(self, region: dict[str, Any], targets: list[str]) -> int:
        """Adds a block that ends by copying what it yields to `targets`, and returns its index."""
        index, block = len(self.program.blocks), Block()
        self.program.blocks.append(block)
        yielded = self.read(region, block)
        # Assign through temporary copies, since a loop may swap its variables.
        copies = [f"{target}'" for target in targets]
        block.ops += _assignments([*copies, *targets], [*yielded, *copies])
        return index

    def _if(self, regions: list[Any], block: Block, inputs: list[str], results: list[str]) -> None:
        negated, mask = (f"{inputs[0]}.{role}" for role in ("not", "mask"))
        block.ops.append(Op("logical_not", {"X": inputs}, {"Out": [negated]}))
        block.ops.append(Op("cast", {"X": [negated]}, {"Out": [mask]}, {"out_dtype": 2}))
        for side, (region, condition) in enumerate(zip(regions, (inputs[0], negated), strict=False)):
            if region["blocks"]:
                made = [f"{name}.{side}" for name in results]
                attributes = {"sub_block": self._nested(region, made)}
                block.ops.append(Op("conditional_block", {"Cond": [condition]}, {"Out": made}, attributes))
        for name in results:
            block.ops.append(Op("select_input", {"X": [f"{name}.0", f"{name}.1"], "Mask": [mask]}, {"Out": [name]}))

    def _while(self, regions: list[Any], block: Block, inputs: list[str], results: list[str]) -> None:
        carried = [f"{results[0]}.going", *results]
        for argument, name in zip(regions[0]["blocks"][0]["args"], results, strict=True):
            self._names[argument["#"]] = [name]
        block.ops += _assignments(carried, inputs)
        attributes = {"sub_block": self._nested(regions[0], carried)}
        block.ops.append(Op("while", {"Condition": carried[:1]}, {"Out": carried}, attributes))


def _assignments(targets: list[str], sources: list[str]) -> list[Op]:
    return [Op("assign", {"X": [source]}, {"Out": [target]}) for target, source in zip(targets, sources, strict=True)]


def _whole(value: Any, attribute: str) -> Any:
    """A constant from PIR's `full` as an attribute.

    `full` holds every number as a float, and gives one number where the attribute is a list.
    """
    if isinstance(value, list):
        return value
    number = int(value) if float(value).is_integer() and abs(value) < 2**63 else value
    return [number] if attribute in ("dim", "axes", "shape", "starts", "ends", "steps", "strides", "shifts") else number

"""The documented ops are the supported ones."""

import runpy
from pathlib import Path

import onnx

from samediff.importing.converters import takes_attribute
from samediff.onnx.definitions import body_versions, find_schema
from samediff.onnx.registry import CONVERTERS


def test_the_table_is_up_to_date():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "write_onnx_ops.py"))
    page = tool["PAGE"].read_text()
    for row in tool["table"]().splitlines():
        is_for_another_onnx = onnx.__version__ in row and f"onnx {onnx.__version__} |" not in page
        assert row in page or is_for_another_onnx, "Run python tools/write_onnx_ops.py"


def test_a_supported_op_is_supported_at_every_opset_with_all_its_attributes():
    lacking = set()
    for newest in (s for s in onnx.defs.get_all_schemas() if not s.domain):
        function = CONVERTERS.get(("", newest.name))
        for opset in range(9, 30):
            schema = find_schema("", newest.name, opset)
            if schema and function:
                lacking |= {
                    name for name in schema.attributes if not takes_attribute(function, name)
                }
            elif schema and body_versions(newest) and not body_versions(schema):
                lacking.add(f"{newest.name} at {schema.since_version}")
    assert lacking == {"pool_strings", "value_string", "value_strings"}

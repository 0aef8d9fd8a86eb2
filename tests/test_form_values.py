import pytest

from doorkeep.form_values import FieldValue, parse_field_value


@pytest.mark.parametrize(
    ("text", "field_type", "expected_value"),
    [("3", "integer", 3), ("1.5", "number", 1.5), ("Yes", "boolean", True), ("a, b", "array", ["a", "b"])],
)
def test_text_is_converted_to_field_type(text, field_type, expected_value):
    assert parse_field_value(text, {"type": field_type}) == FieldValue(expected_value, None)


@pytest.mark.parametrize(("text", "expected_message"), [("nan", "number"), ("11", "maximum")])
def test_invalid_value_has_error_message(text, expected_message):
    assert expected_message in parse_field_value(text, {"type": "number", "maximum": 10}).error_message

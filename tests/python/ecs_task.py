"""Validates an ECS task definition, read from standard input, against botocore's API model."""

import json
import sys

from botocore.session import Session
from botocore.validate import validate_parameters


def validate_enums(value, shape):
    """Raises ValueError for a string outside its enum, which `validate_parameters` accepts."""
    match shape.type_name:
        case "structure":
            for name, member in value.items():
                validate_enums(member, shape.members[name])
        case "list":
            for item in value:
                validate_enums(item, shape.member)
        case "string" if shape.enum and value not in shape.enum:
            raise ValueError(f"{value!r} is not a value of {shape.name}: {shape.enum}")


def main():
    operation = Session().get_service_model("ecs").operation_model("RegisterTaskDefinition")
    definition = json.load(sys.stdin)
    validate_parameters(definition, operation.input_shape)
    validate_enums(definition, operation.input_shape)


if __name__ == "__main__":
    main()

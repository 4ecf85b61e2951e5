"""Fuzz the API from its OpenAPI document with Schemathesis. Fails on any 5xx response."""

from service_common import create_argument_parser, fuzzing, start_backend

if __name__ == "__main__":
    parser = create_argument_parser(__doc__)
    parser.add_argument("--examples", type=int, default=50, help="per operation")
    parser.add_argument("--phases", default="coverage,fuzzing,stateful")
    arguments = parser.parse_args()
    with start_backend(arguments.backend) as backend:
        print(fuzzing.fuzz_api(backend, arguments.examples, arguments.phases))

"""Asks for an object through each popular client, as a new user would, and prints what comes back.

The clients have their own environment, which needs no unmask:

    python -m venv clients && clients/bin/pip install openai langchain-openai instructor 'pydantic-ai-slim[openai]'
    unmask serve --model HuggingFaceTB/SmolLM2-135M-Instruct --port 8000 &
    clients/bin/python tests/stress/clients.py 8000

It has been run with openai 3.76, langchain-openai 1.8, instructor 1.18 and pydantic-ai 2.84. The server needs no key.
"""

import os
import sys
from collections.abc import Callable
from importlib.metadata import version

from pydantic import BaseModel

QUESTION = "Extract the person: Ada is 36 years old and lives in London."
MESSAGES = [{"role": "user", "content": QUESTION}]


class Person(BaseModel):
    name: str
    age: int
    city: str


def confine(port: int) -> None:
    """No tracing, no check for updates, no proxy, and no address but loopback, whatever the environment says."""
    for name in list(os.environ):
        if name.startswith(("LANGCHAIN_", "LANGSMITH_", "LOGFIRE_", "OTEL_", "OPENAI_", "PYDANTIC_AI_")):
            del os.environ[name]
    os.environ |= dict.fromkeys(("DO_NOT_TRACK", "PYDANTIC_AI_NO_VERSION_CHECK", "PYDANTIC_AI_NO_BANNER"), "1")
    os.environ |= {"LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true", "NO_PROXY": "*", "no_proxy": "*"}
    os.environ |= {"OPENAI_BASE_URL": f"http://127.0.0.1:{port}/v1", "OPENAI_API_KEY": "none"}


def calls() -> dict[str, Callable[[], object]]:
    """The clients are imported after `confine`, since some read the environment then."""
    import instructor
    from langchain_openai import ChatOpenAI
    from openai import OpenAI
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel

    model = OpenAI().models.list().data[0].id
    asked = {"model": model, "messages": MESSAGES}

    def streamed() -> object:
        with OpenAI().chat.completions.stream(**asked, response_format=Person) as stream:
            return stream.get_final_completion().choices[0].message.parsed

    chat = ChatOpenAI(model=model)
    return {
        "openai: parse": lambda: (
            OpenAI().chat.completions.parse(**asked, response_format=Person).choices[0].message.parsed
        ),
        "openai: streamed parse": streamed,
        "langchain-openai: default": lambda: chat.with_structured_output(Person).invoke(QUESTION),
        "langchain-openai: function_calling": lambda: chat.with_structured_output(
            Person, method="function_calling"
        ).invoke(QUESTION),
        "instructor: default": lambda: instructor.from_openai(OpenAI()).create(**asked, response_model=Person),
        "pydantic-ai-slim: default": lambda: (
            Agent(OpenAIChatModel(model), output_type=Person).run_sync(QUESTION).output
        ),
    }


def main() -> int:
    confine(int(sys.argv[1]))
    failures = 0
    for label, call in calls().items():
        package, way = label.split(": ")
        try:
            result = call()
        except Exception as error:  # noqa: BLE001 - one client's failure is a result, and the others still run
            result = error
        failures += not isinstance(result, Person)
        print(f"{package} {version(package)}, {way}: {result!r:.300}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main())

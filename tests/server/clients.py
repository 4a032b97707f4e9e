"""LiteLLM and the OpenAI Agents SDK, each as a program that asks a local server and prints what it got as JSON.

They run apart from pytest, since importing them changes the environment and the logging.
"""

import asyncio
import json
import os
import sys
from typing import Literal

from pydantic import BaseModel

LOOK_UPS = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
OFFLINE = {f"LITELLM_LOCAL_{name}": "True" for name in LOOK_UPS}
OFFLINE |= {"LITELLM_MODE": "PRODUCTION", "HF_HUB_OFFLINE": "1", "OPENAI_AGENTS_DISABLE_TRACING": "1", "no_proxy": "*"}


class Sky(BaseModel):
    city: Literal["Oslo", "Tromsø"]
    rain: bool


def through_litellm(url, model):
    import litellm

    litellm.disable_hf_tokenizer_download = True
    asked = {"model": f"hosted_vllm/{model}", "api_base": url, "api_key": "none"}
    labels = {"store": True, "service_tier": "flex", "reasoning_effort": "none", "team": "blue"}
    chat = asked | labels | {"messages": [{"role": "user", "content": "hello there"}], "seed": 1, "threshold": 0.5}
    chunks = list(litellm.completion(**chat, max_tokens=16, stream=True, stream_options={"include_usage": True}))
    tool = {"type": "function", "function": {"name": "sky", "parameters": Sky.model_json_schema()}}
    called = litellm.completion(**chat, tools=[tool], tool_choice="required", parallel_tool_calls=False)
    response = asked | {"input": "hello there", "max_output_tokens": 16, "extra_body": {"seed": 1, "threshold": 0.5}}
    events = list(litellm.responses(**response, stream=True))
    try:
        refusal = litellm.completion(**chat, max_tokens=10**6)
    except litellm.BadRequestError as error:
        refusal = type(error).__name__
    return {
        "texts": [
            litellm.completion(**chat, max_tokens=16).choices[0].message.content,
            "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices),
            litellm.responses(**response).output_text,
            "".join(event.delta for event in events if event.type == "response.output_text.delta"),
        ],
        "tokens": chunks[-1].usage.total_tokens,
        "arguments": called.choices[0].message.tool_calls[0].function.arguments,
        "refusal": refusal,
    }


async def through_agents(url, model, extra_body):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(openai.AsyncOpenAI(base_url=url, api_key="none"), use_for_tracing=False)
    cities, runs = [], []

    @agents.function_tool
    def sky(city: Literal["Oslo", "Tromsø"]) -> str:
        """Tells the weather."""
        cities.append(city)
        return "snow"

    settings = agents.ModelSettings(tool_choice="required", parallel_tool_calls=False, extra_body=extra_body)
    for api in ("responses", "chat_completions"):
        agents.set_default_openai_api(api)
        agent = agents.Agent(
            "forecaster", instructions="Be brief.", model=model, tools=[sky], output_type=Sky, model_settings=settings
        )
        streamed = agents.Runner.run_streamed(agent, "weather?")
        async for _ in streamed.stream_events():
            pass
        runs += [streamed, await agents.Runner.run(agent, "weather?")]
    return {
        "cities": cities,
        "outputs": [run.final_output.model_dump() for run in runs],
        "items": [[item.type for item in run.new_items] for run in runs],
    }


def only_loopback(event, arguments):
    """Ends the program before it looks up or reaches any other host. The libraries would swallow an exception."""
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            print(f"a client tried to reach {host}", file=sys.stderr, flush=True)
            os._exit(1)


if __name__ == "__main__":
    os.environ.update(OFFLINE)
    sys.addaudithook(only_loopback)
    client, url, model, extra_body = sys.argv[1:]
    if client == "litellm":
        print(json.dumps(through_litellm(url, model)))
    else:
        print(json.dumps(asyncio.run(through_agents(url, model, json.loads(extra_body)))))

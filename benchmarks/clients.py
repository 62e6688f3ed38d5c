"""Has popular clients finish tasks against `llm.serve`, with nothing set but the base URL.

    python -m llm.serve granite.pte --backend sim --no-guess &
    pip install langchain langchain-openai langchain-mcp-adapters openai-agents \\
        "pydantic-ai-slim[openai,mcp]" mcp-server-time      # in an environment of their own
    python benchmarks/clients.py http://127.0.0.1:8000/v1

In one task the tool has a bounded argument, and in the other the tools are those of an MCP server.
"""

import argparse
import asyncio
import json
import os
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from pydantic import BaseModel, Field

MODEL = "local"
ENVIRONMENT = {
    "OPENAI_API_KEY": "none",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
}
HEAT = "Set the thermostat to 21 degrees."
CONVERT = "Convert 09:00 from the timezone Asia/Tokyo to Asia/Kolkata. What time is it there?"
CONVERTED = "5:30"  # neither place has summer time
TIME_SERVER = {"command": sys.executable, "args": ["-m", "mcp_server_time", "--local-timezone=UTC"]}

settings: list[int] = []  # what the thermostat was set to


def set_thermostat(celsius: Annotated[int, Field(ge=16, le=30)]) -> str:
    """Sets the room's thermostat."""
    settings.append(celsius)
    return f"The thermostat is set to {celsius} degrees."


class Setting(BaseModel):
    """Sets the room's thermostat."""

    celsius: int = Field(ge=16, le=30)


async def with_openai(prompt: str, mcp: bool) -> str:
    import openai

    if not mcp:
        tool = openai.pydantic_function_tool(Setting, name="set_thermostat")

        async def heat(_: str, arguments: Any) -> str:
            return set_thermostat(arguments.celsius)

        return await _parse_until_answered(prompt, [tool], heat)

    from mcp import ClientSession, StdioServerParameters, stdio_client

    async with (
        stdio_client(StdioServerParameters(**TIME_SERVER)) as streams,
        ClientSession(*streams) as session,
    ):
        await session.initialize()
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": tool.inputSchema}
            for tool in (await session.list_tools()).tools
        ]
        # `parse` takes only strict tools.
        tools = [{"type": "function", "function": each | {"strict": True}} for each in functions]

        async def call(name: str, arguments: Any) -> str:
            return (await session.call_tool(name, arguments)).content[0].text

        return await _parse_until_answered(prompt, tools, call)


async def _parse_until_answered(
    prompt: str, tools: list[Any], run: Callable[[str, Any], Awaitable[str]]
) -> str:
    import openai

    messages: list[Any] = [{"role": "user", "content": prompt}]
    async with openai.AsyncOpenAI() as client:
        for _ in range(5):
            reply = await client.chat.completions.parse(model=MODEL, messages=messages, tools=tools)
            messages.append(message := reply.choices[0].message)
            if not message.tool_calls:
                return message.content
            for call in message.tool_calls:
                result = await run(call.function.name, call.function.parsed_arguments)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise RuntimeError(f"the model keeps calling tools: {json.dumps(messages, default=str)}")


async def with_langchain(prompt: str, mcp: bool) -> str:
    from langchain.agents import create_agent
    from langchain_mcp_adapters.client import MultiServerMCPClient

    servers = MultiServerMCPClient({"time": TIME_SERVER | {"transport": "stdio"}})
    agent = create_agent(f"openai:{MODEL}", await servers.get_tools() if mcp else [set_thermostat])
    state = await agent.ainvoke({"messages": [{"role": "user", "content": prompt}]})
    return state["messages"][-1].text


async def with_pydantic_ai(prompt: str, mcp: bool) -> str:
    from pydantic_ai import Agent

    if mcp:
        from fastmcp.client.transports import StdioTransport
        from pydantic_ai.mcp import MCPToolset

        toolset = MCPToolset(StdioTransport(**TIME_SERVER, keep_alive=False))
        agent = Agent(f"openai:{MODEL}", toolsets=[toolset])
    else:
        agent = Agent(f"openai:{MODEL}", tools=[set_thermostat])
    async with agent.run_stream(prompt) as run:
        return await run.get_output()


async def with_agents_sdk(prompt: str, mcp: bool) -> str:
    from agents import Agent, Runner, function_tool
    from agents.mcp import MCPServerStdio

    if not mcp:
        agent = Agent(name="home", tools=[function_tool(set_thermostat)])
        return (await Runner.run(agent, prompt)).final_output
    async with MCPServerStdio(TIME_SERVER, client_session_timeout_seconds=60) as server:
        run = Runner.run_streamed(Agent(name="clock", mcp_servers=[server]), prompt)
        async for _ in run.stream_events():
            pass
        return run.final_output


CLIENTS = {
    "openai": with_openai,
    "langchain": with_langchain,
    "pydantic-ai": with_pydantic_ai,
    "agents-sdk": with_agents_sdk,
}


async def run_tasks(names: list[str]) -> bool:
    """Prints a line for each task, and says whether all were done."""
    results = []
    for name in names:
        for task, prompt in (("bounded", HEAT), ("mcp", CONVERT)):
            settings.clear()
            start = time.monotonic()
            answer = await CLIENTS[name](prompt, task == "mcp")
            results.append(CONVERTED in answer if task == "mcp" else settings == [21])
            verdict, seconds = "done" if results[-1] else "WRONG", time.monotonic() - start
            print(f"{name:12}{task:8}{verdict:6}{seconds:4.0f} s  {answer!r}", flush=True)
    return all(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="the server's base URL")
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    args = parser.parse_args()
    os.environ.update(ENVIRONMENT, OPENAI_BASE_URL=args.url)
    sys.exit(not asyncio.run(run_tasks(args.clients)))

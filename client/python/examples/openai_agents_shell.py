"""Makes Pinfold the shell of an agent in the OpenAI Agents SDK."""

from agents import Agent, ShellCallOutcome, ShellCommandOutput, ShellCommandRequest, ShellResult, ShellTool

from pinfold import AsyncClient


def confined_agent(client: AsyncClient, space: str) -> Agent[None]:
    async def run(command: str, timeout_ms: int | None) -> ShellCommandOutput:
        done = await client.run(["bash", "-c", command], space=space, presets=["shell"], timeout_ms=timeout_ms)
        outcome = ShellCallOutcome("timeout" if done.timed_out else "exit", done.status)
        return ShellCommandOutput(done.stdout, done.stderr + done.explanation, outcome, command)

    async def execute(request: ShellCommandRequest) -> ShellResult:
        action = request.data.action
        return ShellResult([await run(command, action.timeout_ms) for command in action.commands])

    return Agent(name="coder", tools=[ShellTool(executor=execute)])

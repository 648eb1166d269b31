import pytest
from mcp import MCPError

from tests.server.stand_ins import PROTOCOL_STYLES, connected

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("mode", PROTOCOL_STYLES)
async def test_every_workflow_is_a_prompt_that_needs_no_argument(mode):
    async with connected(mode=mode) as client:
        prompts = (await client.list_prompts()).prompts
        texts = [(await client.get_prompt(prompt.name)).messages[0].content.text for prompt in prompts]
    names = {prompt.name for prompt in prompts}
    assert names == {"record-trace", "analyze-trace", "compare-traces", "debug-multi-gpu", "tune-kernel"}
    for prompt, text in zip(prompts, texts, strict=True):
        assert text.startswith(f"# {prompt.title}\n")
        assert "## Rules" in text and "{{" not in text


async def test_the_arguments_that_were_given_end_the_prompt():
    async with connected() as client:
        prompt = await client.get_prompt("compare-traces", {"trace": "/runs/new", "reference": ""})
    assert prompt.messages[0].content.text.endswith("\n\n## This request\n\n- trace: /runs/new")


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [("../LICENSE", {}, "not_found: .*analyze-trace"), ("compare-traces", {"base": "a"}, "takes: trace, reference")],
)
async def test_a_wrong_request_is_told_what_there_is(name, arguments, expected):
    async with connected() as client:
        with pytest.raises(MCPError, match=expected):
            await client.get_prompt(name, arguments)

"""A summariser from a `provider:model` string, through pydantic-ai (the `llm` extra)."""

from engines.compaction.summarise import Summariser, SummaryRequest
from transcript import InvalidInput, needs_extra

_TIMEOUT = 60  # seconds for one request, so that a summary's deadline allows another


def provider_summariser(name: str) -> Summariser:
    """The provider's SDK takes its key and address from the environment, and obeys rate limits."""
    with needs_extra("llm"):
        from pydantic_ai.direct import model_request
        from pydantic_ai.exceptions import UnexpectedModelBehavior, UserError
        from pydantic_ai.messages import ModelRequest
        from pydantic_ai.models import infer_model
    try:
        model = infer_model(name)
    except (UserError, ValueError, ImportError) as error:
        raise InvalidInput(
            f"summariser={name!r} cannot be used: {str(error).rstrip('.')}. "
            "Name it as provider:model, with that provider's package and key in place."
        ) from error

    async def summariser(request: SummaryRequest) -> str:
        prompt = ModelRequest.user_text_prompt(
            request.prompt, instructions=request.system_prompt or None
        )
        response = await model_request(
            model, [prompt], model_settings={"max_tokens": request.max_tokens, "timeout": _TIMEOUT}
        )
        if response.finish_reason in ("length", "content_filter", "error"):
            raise UnexpectedModelBehavior("The summary was cut off.")
        return response.text or ""

    return summariser

"""A client for an OpenAI-compatible endpoint. Answers are cached on disk, so an interrupted job can resume."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from ..errors import UserError, get_first_line
from ..progress import ProgressBar
from ..text.documents import CHARS_PER_TOKEN, REASONING_FIELDS

API_KEY_VARIABLE = "DICTLEARN_API_KEY"  # OPENAI_API_KEY is not used: it must not be sent to an arbitrary endpoint.
TEMPLATE_TOKENS = 30  # The approximate number of tokens that a chat template adds.
REASONING_TOKENS = 8192  # The output limit of a request to a reasoning model.
PROBE_QUESTION, PROBE_TOKENS = "Is water wet? Answer yes or no.", 1024
MAX_FAILURE_FRACTION = 0.1  # Of the questions in one call of `request_answers`.
MAX_EXCESS_FAILURES = 8  # Failures minus answers. It stops a large job early if every request fails.
# Reasoning that the server leaves in the content. The opening tag may be part of the prompt, and so be absent.
INLINE_REASONING_PATTERN = re.compile(
    r".*(</think(ing)?>|\[/THINK]|<\|channel\|>final<\|message\|>|assistantfinal)"
    r"|\s*(<think(ing)?>|\[THINK]|<\|channel\|>).*",
    re.DOTALL,
)


def estimate_tokens(questions: Sequence[str]) -> int:
    """Estimate the total number of input tokens for `questions`, including the chat template."""
    return sum(len(question) // CHARS_PER_TOKEN + TEMPLATE_TOKENS for question in questions)


def _strip_reasoning(content: str) -> str:
    match = INLINE_REASONING_PATTERN.match(content)
    return content[match.end() if match else 0 :].strip()


class Reply(NamedTuple):
    answer: str  # The content, without reasoning.
    has_reasoning: bool
    finish_reason: str | None

    @classmethod
    def from_json(cls, body: Any) -> "Reply":
        """Parse a chat completion. Raise LookupError, TypeError or AttributeError if `body` is not one."""
        choice = body["choices"][0]
        message = choice["message"]
        content = message.get("content") or ""
        has_reasoning = any(map(message.get, REASONING_FIELDS))
        if isinstance(content, list):
            has_reasoning |= any(part.get("type") in REASONING_FIELDS for part in content)
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        token_counts = (body.get("usage") or {}).get("completion_tokens_details") or {}
        has_reasoning |= bool(token_counts.get("reasoning_tokens") or INLINE_REASONING_PATTERN.match(content))
        return cls(_strip_reasoning(content), has_reasoning, choice.get("finish_reason"))


class Endpoint:
    def __init__(self, url: str, model: str, cache_path: Path, concurrency: int = 8) -> None:
        """`cache_path` is a JSON Lines file. Its answers are loaded, and each new answer is appended on arrival."""
        from openai import OpenAI

        if not url.startswith(("http://", "https://")):
            raise UserError(
                f"--endpoint is {url!r}; expected an http:// or https:// URL such as http://localhost:8000/v1"
            )
        api_key = os.environ.get(API_KEY_VARIABLE) or "none"
        self.client = OpenAI(base_url=url, api_key=api_key, organization="", project="", max_retries=4)
        self.url, self.model, self.path, self.concurrency = url, model, cache_path, concurrency
        self.answers: dict[str, str] = {}
        self._lock, self._probe_lock = Lock(), Lock()
        self._rejected_parameters: set[str] = set()
        self._is_reasoning_model: bool | None = None  # None until a reply shows it.
        for line in cache_path.read_text(encoding="utf-8").splitlines() if cache_path.exists() else ():
            with suppress(ValueError):  # A killed process may leave a truncated line.
                self.answers |= {key: _strip_reasoning(answer) for key, answer in json.loads(line).items()}

    def _hash_question(self, question: str) -> str:
        return hashlib.sha256(f"{self.model}\n{question}".encode()).hexdigest()[:32]

    def _get_answer(self, question: str) -> str:
        return self.answers.get(self._hash_question(question), "")

    def _save_answer(self, question: str, answer: str) -> None:
        entry = {self._hash_question(question): answer}
        with self._lock, self.path.open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(entry)}")
            self.answers |= entry

    def discard_answers(self, questions: Iterable[str]) -> None:
        """Remove the answers to `questions` from the cache, so that they are requested again."""
        for question in filter(self._get_answer, questions):
            self._save_answer(question, "")

    def find_unanswered(self, questions: Sequence[str]) -> list[str]:
        """Return the distinct `questions` whose cached answer is missing or empty."""
        return [question for question in dict.fromkeys(questions) if not self._get_answer(question)]

    def print_estimate(self, request_count: int, input_tokens: int, output_tokens: int) -> None:
        """Print the number of requests and the estimated token counts to stderr."""
        print(
            f"To send to {self.model} at {self.url}: {request_count:,} requests, with an estimated "
            f"{input_tokens:,} tokens in and at most {output_tokens:,} out. A reasoning model may use "
            f"{REASONING_TOKENS:,} output tokens per request.",
            file=sys.stderr,
        )

    def _send_request(self, question: str, max_tokens: int) -> Reply:
        """Send `question`. A parameter that the server rejects is replaced or omitted, here and in later requests."""
        from openai import APIStatusError, OpenAIError

        rejected = self._rejected_parameters.copy()
        limit_name = "max_completion_tokens" if "max_tokens" in rejected else "max_tokens"
        parameters: dict[str, Any] = {limit_name: max_tokens, "temperature": 0}
        parameters = {name: value for name, value in parameters.items() if name not in rejected}
        try:
            response = self.client.chat.completions.with_raw_response.create(
                model=self.model, messages=[{"role": "user", "content": question}], **parameters
            )
        except OpenAIError as error:
            if isinstance(error, APIStatusError) and error.status_code in (400, 422):
                # An error about the limit's value, such as one above the context length, may not name the parameter.
                names = [name for name in parameters if name in str(error)] or [limit_name] * ("tokens" in str(error))
                if names and names[0] in parameters:
                    self._rejected_parameters.add(names[0])
                    return self._send_request(question, max_tokens)
            raise UserError(f"{self.url} failed: {get_first_line(error)}. Rerun the same command to resume") from None
        try:
            return Reply.from_json(json.loads(response.text))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UserError(
                f"{self.url} returned {response.text!r:.200}; expected a chat completion with a message in `choices`. "
                "Rerun the same command to resume"
            ) from None

    def _detect_reasoning(self) -> bool:
        """Return whether the model reasons. Truncated reasoning without an opening tag looks like an answer."""
        with self._probe_lock:
            if self._is_reasoning_model is None:
                reply = self._send_request(PROBE_QUESTION, PROBE_TOKENS)
                is_reasoning = reply.has_reasoning or reply.finish_reason == "length"
                self._is_reasoning_model = self._is_reasoning_model or is_reasoning
            return self._is_reasoning_model

    def _request_answer(self, question: str, max_tokens: int) -> str | None:
        """Request and cache the answer to `question`. Return None, or else the reason that there is no answer."""
        limit = REASONING_TOKENS if self._is_reasoning_model else max_tokens
        reply = self._send_request(question, limit)
        if reply.has_reasoning:
            self._is_reasoning_model = True
        is_truncated = reply.finish_reason == "length"
        if limit < REASONING_TOKENS and (not reply.answer or (is_truncated and self._detect_reasoning())):
            return self._request_answer(question, REASONING_TOKENS)
        if is_truncated and limit >= REASONING_TOKENS:
            return f"the reply was truncated, with a limit of {limit:,} tokens"
        if not reply.answer or reply.finish_reason in ("content_filter", "error"):
            return f"the reply had no complete answer, and its finish_reason was {reply.finish_reason!r}"
        self._save_answer(question, reply.answer)
        return None

    def request_answers(self, questions: Sequence[str], max_tokens: int) -> list[str]:
        """Return one answer per question, without reasoning. Only uncached questions are sent.

        Args:
            max_tokens: The output limit of a request. A reasoning model gets REASONING_TOKENS instead.

        Returns:
            The answers. A failed answer is "", and is not cached. UserError is raised if over a tenth fail.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        pending, question_count = self.find_unanswered(questions), len(set(questions))
        answer_count, failure_count, summary = question_count - len(pending), 0, ""
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            results = pool.map(self._request_answer, pending, [max_tokens] * len(pending))
            for failure in ProgressBar("Waiting for the endpoint", results, total=len(pending)):
                if failure is None:
                    answer_count += 1
                    continue
                failure_count += 1
                summary = (
                    f"{self.model} at {self.url} did not answer {failure_count:,} of "
                    f"{answer_count + failure_count:,} questions: {failure}. Rerun the same command to retry them"
                )
                if failure_count > min(MAX_FAILURE_FRACTION * question_count, answer_count + MAX_EXCESS_FAILURES):
                    raise UserError(f"{summary}, or use another model")
        finally:
            pool.shutdown(cancel_futures=True)
        if summary:
            print(f"{summary}.", file=sys.stderr)
        return [*map(self._get_answer, questions)]

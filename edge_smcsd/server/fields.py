"""The request fields that OpenAI, Anthropic, Ollama, llama-server and vLLM define, and what becomes of each.

A field is honoured, or harmless because a reply is as good without it, or refused by name. One that no table lists is
ignored, as those servers ignore what they do not know.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import InputError
from ..settings import Constraints, Settings, pick

_OFF: tuple[Any, ...] = (False, "", [], {})  # 0 equals False
_UNLIMITED = -1
# llama-server's and vLLM's names for our settings.
OTHER_NAMES = {
    "guided_choice": "choices",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
    "reasoning_budget_tokens": "reasoning_budget",
    "thinking_budget_tokens": "reasoning_budget",
    "thinking_token_budget": "reasoning_budget",
}


def under_our_names(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings among a request's fields, unchecked."""
    settings = pick(Settings, given)
    if settings.get("reasoning_budget") == _UNLIMITED:
        del settings["reasoning_budget"]
    for theirs, ours in OTHER_NAMES.items():
        value = given.get(theirs)
        if value in (None, "", [], _UNLIMITED):
            continue
        if settings.get(ours) not in (None, "", [], value):
            raise InputError(f"{theirs} and {ours} are one setting, and the request gives it two values", theirs)
        settings[ours] = value
    return settings


class Fields(NamedTuple):
    honoured: frozenset[str]
    harmless: frozenset[str]
    refused: Mapping[str, tuple[Any, ...]]  # each with the values that ask for nothing

    @property
    def names(self) -> frozenset[str]:
        return self.honoured | self.harmless | set(self.refused)

    def check(self, given: Mapping[str, Any]) -> None:
        for name, value in given.items():
            if name in self.refused and value is not None and value not in self.refused[name]:
                raise InputError(f"{name} is not supported", name)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _unless_off(text: str) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(text.split(), _OFF)


# llama-server takes its own fields on all the routes that it shares with OpenAI and Anthropic.
_SAMPLING = _names("temperature top_k top_p min_p repeat_penalty repeat_last_n presence_penalty frequency_penalty seed")
_CONSTRAINTS = frozenset([*Constraints.__annotations__, *OTHER_NAMES])
_PROGRAMS = _unless_off("check")  # no request may name one
_LLAMA_HARMLESS = _names("""
    verbose timings_per_token return_progress sse_ping_interval response_fields id_slot n_keep n_discard n_cache_reuse
    t_max_prompt_ms backend_sampling min_keep samplers preserved_tokens reasoning_format reasoning_control
    speculative.n_max speculative.n_min speculative.p_min speculative.type speculative.ngram_size_n
    speculative.ngram_size_m speculative.ngram_min_hits
""")
# These only tune something that is refused once it is switched on.
_LLAMA_TUNING = _names("""
    xtc_threshold dynatemp_exponent dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers mirostat_tau
    mirostat_eta adaptive_decay grammar_triggers
""")
_LLAMA_REFUSED = {
    **_unless_off("lora dry_multiplier xtc_probability dynatemp_range mirostat ignore_eos n_indent n_probs"),
    **_unless_off("post_sampling_probs grammar_lazy reasoning_budget_message reasoning_budget_start_tag"),
    **_unless_off("reasoning_budget_end_tag reasoning_budget_end_tags"),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (-1, 0)),
    "adaptive_target": (-1,),
    **dict.fromkeys(("typical_p", "n_cmpl"), (1,)),
}
_VLLM_HARMLESS = _names("""
    priority request_id session_id cache_salt stream_interval kv_transfer_params ec_transfer_params include_reasoning
    guided_decoding_backend guided_whitespace_pattern media_io_kwargs mm_processor_kwargs return_mm_kwargs
    length_penalty truncation_side spaces_between_special_tokens add_special_tokens routed_experts_prompt_start
    return_token_offsets
""")
_VLLM_REFUSED = {
    **_unless_off("structural_tag use_beam_search stop_token_ids min_tokens"),
    **_unless_off("include_stop_str_in_output allowed_token_ids bad_words logits_processors documents chat_template"),
    **_unless_off("watermarking repetition_detection vllm_xargs prompt_embeds logprob_token_ids return_token_ids"),
    **_unless_off("return_tokens_as_token_ids return_prompt_text truncate_prompt_tokens"),
    "prompt_logprobs": (),
    "skip_special_tokens": (True,),
}
_OTHERS_HARMLESS = _LLAMA_HARMLESS | _LLAMA_TUNING | _VLLM_HARMLESS
_OTHERS_REFUSED = _LLAMA_REFUSED | _VLLM_REFUSED | _PROGRAMS
_SCHEMAS_ELSEWHERE = _unless_off("json_schema guided_json structured_outputs")
_ACCOUNTING = _names("""
    user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_options prompt_cache_retention
""")

OPENAI = Fields(
    honoured=_SAMPLING
    | _CONSTRAINTS
    | _names("""
        model messages prompt suffix n best_of echo stream stream_options stop logit_bias logprobs top_logprobs
        max_tokens max_completion_tokens n_predict repetition_penalty response_format json_schema guided_json
        structured_outputs tools tool_choice parallel_tool_calls reasoning_effort chat_template_kwargs
        continue_final_message add_generation_prompt cache_prompt return_tokens
    """),
    harmless=_ACCOUNTING | _OTHERS_HARMLESS | _names("prediction verbosity"),
    refused={
        **_OTHERS_REFUSED,
        **_unless_off("audio functions moderation"),
        "function_call": ("none", "auto"),
        "modalities": ([], ["text"]),
        "web_search_options": (),
    },
)
RESPONSES = Fields(
    honoured=_SAMPLING
    | _CONSTRAINTS
    | _names("""
        model input instructions stream max_output_tokens text reasoning tools tool_choice parallel_tool_calls include
    """),
    harmless=_ACCOUNTING
    | _OTHERS_HARMLESS
    | _names("""
        stream_options truncation max_tool_calls context_management background_options access_programs storage_routing
    """),
    refused=_OTHERS_REFUSED
    | _SCHEMAS_ELSEWHERE
    | _unless_off("previous_response_id conversation background prompt top_logprobs moderation image"),
)
ANTHROPIC = Fields(
    honoured=_SAMPLING
    | _CONSTRAINTS
    | _names("model messages system stream max_tokens stop_sequences thinking tools tool_choice output_config"),
    harmless=_OTHERS_HARMLESS
    | _names("""
        metadata cache_control service_tier speed inference_geo diagnostics user_profile_id workspace_id betas
        billing_policy context_management fallbacks fallback_credit_token server_timeout_minutes
    """),
    refused=_OTHERS_REFUSED | _SCHEMAS_ELSEWHERE | _unless_off("container mcp_servers compaction resumption thread"),
)
OLLAMA = Fields(
    honoured=_CONSTRAINTS
    | _names("""
        model messages prompt suffix system context raw stream format options keep_alive tools think truncate logprobs
        top_logprobs return_progress images
    """),
    harmless=_names("shift"),
    refused=_PROGRAMS | _unless_off("template width height steps _debug_render_only"),
)
OLLAMA_OPTIONS = Fields(
    honoured=_SAMPLING | _CONSTRAINTS | _names("stop num_predict num_ctx"),
    # From `numa` on, Ollama itself no longer reads them.
    harmless=_names("""
        num_keep num_batch num_gpu main_gpu num_thread use_mmap draft_num_predict
        numa low_vram f16_kv logits_all vocab_only use_mlock embedding_only tfs_z penalize_newline mirostat mirostat_tau
        mirostat_eta
    """),
    refused={"typical_p": (1,), **_PROGRAMS},
)

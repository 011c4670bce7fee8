"""One proxy before several real servers, and one trace through it into a real one."""

import time

import pytest

from tests.outside import ROOT, SMALL_MODEL
from tests.servers.launch import launch
from tests.servers.models import GRANITE, JSON_CALLER
from tests.serving import CLIENT, Child, child, environment, free_port

pytestmark = pytest.mark.slow


def test_a_stored_response_continues_across_three_kinds_of_engine(tmp_path):
    with launch("vllm", GRANITE) as vllm, launch("llama.cpp", GRANITE) as llama:
        (config := tmp_path / "tokensieve.toml").write_text(
            f'[models.one]\nupstream = "{vllm.url}"\n'
            f'[models.two]\nupstream = "{llama.url}/v1"\naliases = ["claude-haiku-4-5"]\n'
            f'[models.three]\nmodel = "{GRANITE.source}"\n'
            f'[models.small]\nmodel = "{SMALL_MODEL}"\n'
        )
        with child("serve", "--config", config) as proxy:
            proxy.wait_until(lambda: set(CLIENT.get(f"{proxy.url}/readyz").json()["models"].values()) == {"ok"})
            previous, prompts = None, {}
            for model, text in [
                ("one", "My cat is called Biscuit."),
                ("claude-haiku-4-5", "What is my cat called?"),
                ("three", "Say the name of my cat again."),
                ("small", "Say the name of my cat again."),
            ]:
                body = {"model": model, "input": text, "previous_response_id": previous, "max_output_tokens": 24}
                reply = CLIENT.post(f"{proxy.url}/v1/responses", json=body | {"temperature": 0}, timeout=300).json()
                previous, prompts[reply["model"]] = reply["id"], reply["usage"]["input_tokens"]
                assert reply["output"][0]["content"][0]["text"]
            assert list(prompts) == ["one", "two", "three", "small"]
            assert prompts["one"] < prompts["two"] < prompts["three"] < prompts["small"]
            assert b"Biscuit" in llama.vocabulary.join(llama.generations[-1].prompt)
            servers = {name.partition("tokensieve_upstream=")[2].partition("}")[0] for name in proxy.metrics()}
            assert servers >= {"one", "three", "small"}


@pytest.fixture
def phoenix(tmp_path):
    """Arize Phoenix, which receives OTLP over both gRPC and HTTP. Its gRPC port is open on every interface."""
    program, port, grpc_port = ROOT / ".tools/phoenix/bin/phoenix", free_port(), free_port()
    if not program.exists():
        pytest.skip("Phoenix is not installed; run tests/upstreams/setup.sh")
    settings = {"HOST": "127.0.0.1", "PORT": port, "GRPC_PORT": grpc_port, "WORKING_DIR": tmp_path}
    settings |= {"TELEMETRY_ENABLED": "false", "ALLOW_EXTERNAL_RESOURCES": "false"}
    variables = {f"PHOENIX_{name}": str(value) for name, value in settings.items()}
    with Child([program, "serve"], port, environment(**variables)) as receiver:
        receiver.grpc_url = f"http://127.0.0.1:{grpc_port}"
        yield receiver.wait_for("/healthz")


def test_one_trace_runs_from_the_client_through_us_into_vllm(phoenix):
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.propagate import inject
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor

    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{phoenix.url}/v1/traces")))
    ours = {"OTEL_EXPORTER_OTLP_ENDPOINT": phoenix.grpc_url, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    flags = "--otlp-traces-endpoint", f"{phoenix.url}/v1/traces"
    with launch("vllm", JSON_CALLER, *flags, OTEL_EXPORTER_OTLP_TRACES_PROTOCOL="http/protobuf") as server:
        server.play("Hush, hello.")
        with (
            child("serve", "--upstream", server.url, **ours) as proxy,
            provider.get_tracer("agent").start_as_current_span("agent") as agent,
        ):
            inject(headers := {})
            body = {"messages": [{"role": "user", "content": "Hush."}]}
            CLIENT.post(f"{proxy.url}/v1/chat/completions", json=body, headers=headers).raise_for_status()
        trace_id, deadline, spans = f"{agent.get_span_context().trace_id:032x}", time.monotonic() + 60, {}
        while "llm_request" not in spans and time.monotonic() < deadline:
            time.sleep(1)
            listed = CLIENT.get(f"{phoenix.url}/v1/projects/default/spans", params={"limit": 1000}).json()["data"]
            spans = {span["name"]: span for span in listed if span["context"]["trace_id"] == trace_id}
    chain = [spans[name] for name in ("agent", "POST /v1/chat/completions", "chat model", "llm_request")]
    assert [span["parent_id"] for span in chain[1:]] == [span["context"]["span_id"] for span in chain[:-1]]
    assert "Hush" not in str(chain)
    assert [line["trace_id"] for line in proxy.log() if line["message"] == "request"] == [trace_id]

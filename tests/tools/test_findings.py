from tracelens_mcp.synthetic import transformer_training


def test_every_piece_of_evidence_can_be_called_as_it_stands_and_keeps_the_scope(ask, opened):
    faults = dict.fromkeys(["unfused_attention", "unaligned_vocabulary", "item_sync", "recompute"], True)
    job = opened(transformer_training(layers=1, ddp="exposed", slow_dataloader_us=9000, **faults))

    rows = ask("findings", trace=job.id, step="11-12", arch="H200", limit=50).result.rows

    assert {"unfused_attention", "input_pipeline", "exposed_communication"} <= {row.kind for row in rows}
    for call in (call for row in rows for call in row.evidence):
        shown = ask(call.tool, **call.arguments).data
        assert shown["scope"]["steps"] == "11-12" if "scope" in shown else call.arguments["trace"] == job.id
        assert shown.get("arch") in (None, "H200-SXM")

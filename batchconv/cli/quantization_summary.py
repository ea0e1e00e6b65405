"""Formatting `Result.quantization` for the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any


def format_accuracy(report: Mapping[str, Any]) -> Iterator[str]:
    """Yield a line for the worst output of each signature, and one for each classifier output."""
    signatures = list(dict.fromkeys(output["signature"] for output in report["outputs"]))
    if not signatures:
        yield f"  {report['mode']} accuracy: not measured"
    for signature in signatures:
        prefix = f"{signature}/" if len(signatures) > 1 else ""
        worst = min((x for x in report["outputs"] if x["signature"] == signature), key=lambda x: x["snr_db"])
        yield (
            f"  {report['mode']} accuracy: {worst['snr_db']} dB on {worst['measured_on']} "
            f"(worst output: {prefix}{worst['name']})"
        )
        for classifier in report["classifiers"]:
            if classifier["signature"] == signature:
                yield f"  {prefix}{classifier['name']}: {_format_classifier(classifier)}"


def _format_classifier(classifier: Mapping[str, Any]) -> str:
    text = f"top-1 agreement with the float model {classifier['top1_agreement']:.1%}"
    if classifier["float_accuracy"] is not None:
        text += f", accuracy {classifier['float_accuracy']:.1%} before and {classifier['quantized_accuracy']:.1%} after"
    return f"{text}, in {classifier['prediction_count']} predictions"


def format_sensitivity(report: Mapping[str, Any]) -> Iterator[str]:
    if not (rows := report["sensitivity"]):
        yield "Layer sensitivity: not measured, because the accuracy guard ranked no layers"
        return
    has_several_signatures = len({output["signature"] for output in report["outputs"]}) > 1
    yield "Layer sensitivity: the worst output with only that layer quantized (~ is an estimate from a group of layers)"
    yield f"  {'dB':>6}  {'quantized':9}  {'promoted':8}  layer"
    for row in rows:
        snr = ("~" if row["group_size"] > 1 else "") + str(row["snr_db"])
        name = f"{row['signature']}/{row['name']}" if has_several_signatures else row["name"]
        yield f"  {snr:>6}  {row['quantized']:9}  {'yes' if row['promoted'] else 'no':8}  {name} ({row['operator']})"

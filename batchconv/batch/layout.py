"""The paths that a run uses besides its models, relative to the output directory."""

REPORT_FILES = JSON_REPORT, JUNIT_REPORT, HTML_REPORT = "report.json", "junit.xml", "report.html"

STATE_DIRECTORY = ".batchconv"
CACHE_DIRECTORY = f"{STATE_DIRECTORY}/cache"
OUTPUT_INDEX = f"{STATE_DIRECTORY}/outputs.json"
LAST_COMPLETE_REPORT = f"{STATE_DIRECTORY}/last-complete-report.json"  # used while report.json omits some models

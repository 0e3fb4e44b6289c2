# python train.py 'hydra.searchpath=[pkg://rankfilter]' hydra/job_logging=rankfilter
version: 1
disable_existing_loggers: false
filters:
  rank:
    (): rankfilter.RankFilter
    backlog: 20
  # Not a filter: dictConfig has no other way to call a function.
  capture:
    (): rankfilter.capture
formatters:
  json:
    (): rankfilter.JsonFormatter
  text:
    (): rankfilter.TextFormatter
handlers:
  console:
    class: rankfilter.ConsoleHandler
    formatter: json
  file:
    class: rankfilter.RankFileHandler
    filename: ${hydra.runtime.output_dir}/{role}-{rank}.jsonl
root:
  level: INFO
  filters: [rank]
  handlers: [console, file]

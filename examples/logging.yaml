version: 1
disable_existing_loggers: false
filters:
  rank: {(): rankfilter.RankFilter}
formatters:
  json: {(): rankfilter.JsonFormatter}
handlers:
  console: {class: rankfilter.ConsoleHandler, formatter: json}
  file: {class: rankfilter.RankFileHandler, filename: "logs/{role}-{rank}.jsonl"}
root: {level: INFO, filters: [rank], handlers: [console, file]}

version: 1
disable_existing_loggers: false
filters:
  rank: {(): rankfilter.RankFilter, per: role, roles: {producer: all}}
formatters:
  text: {(): rankfilter.TextFormatter}
handlers:
  console: {class: rankfilter.ConsoleHandler, formatter: text}
  file: {class: rankfilter.RankFileHandler, filename: "logs/{role}-{rank}.jsonl"}
root: {level: INFO, filters: [rank], handlers: [console, file]}

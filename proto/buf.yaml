version: v2
lint:
  use:
    - STANDARD
    - COMMENT_SERVICE
    - COMMENT_RPC
    - COMMENT_MESSAGE
    - COMMENT_ENUM
  ignore:
    # The Open Inference Protocol fixes this file's package and names.
    - tokenwire/kserve
  ignore_only:
    # Generate, GenerateStream and Render share their messages on purpose: what Render shows is
    # what Generate runs, and a reply is the joined stream.
    # Every change that AdminService makes is answered alike.
    RPC_REQUEST_RESPONSE_UNIQUE:
      - tokenwire/v1/admin.proto
      - tokenwire/v1/inference.proto
    RPC_REQUEST_STANDARD_NAME:
      - tokenwire/v1/inference.proto
    RPC_RESPONSE_STANDARD_NAME:
      - tokenwire/v1/admin.proto
      - tokenwire/v1/inference.proto
breaking:
  use:
    - FILE

# Any OpenAI-compatible endpoint, such as http://127.0.0.1:8000/v1. Without one, the random guesser answers.
policy_base_url: null
policy_model_name: random-guesser
policy_api_key: ${oc.env:POLICY_API_KEY,null}

__NAME___agent:
  responses_api_agents:
    __FOLDER__:
      entrypoint: app.py
      base_url: ${policy_base_url}
      model: ${policy_model_name}
      api_key: ${policy_api_key}
      model_server: {type: responses_api_models, name: __NAME___random_guesser}
      datasets:
        - {name: example, type: example, jsonl_fpath: data/example.jsonl}

__NAME___random_guesser:
  responses_api_models:
    __FOLDER__:
      entrypoint: random_guesser.py

import jsonschema

METHODS = ("put", "get", "post", "patch", "delete")
"""An order in which the examples make sense: what is put is deleted last."""


def operations(schema):
    listed = [(method, path, each) for path, methods in schema["paths"].items() for method, each in methods.items()]
    return sorted(listed, key=lambda item: METHODS.index(item[0]))


def examples(schema, content):
    own = content["schema"]
    named = schema["components"]["schemas"].get(own.get("$ref", "").rpartition("/")[2], {})
    listed = [example["value"] for example in content.get("examples", {}).values()]
    return listed or own.get("examples") or named.get("examples")


def test_every_operation_has_an_example_that_works_and_a_reply_of_its_declared_type(serve):
    server = serve(token="secret")
    schema = server.request("GET", "/openapi.json", headers={"Authorization": ""}).json()
    assert len(operations(schema)) > 20
    for method, path, operation in operations(schema):
        places = {p["name"]: p["schema"]["examples"][0] for p in operation.get("parameters", []) if p["in"] == "path"}
        body = operation.get("requestBody")
        bodies = examples(schema, body["content"]["application/json"]) if body else [None]
        assert bodies, f"{method} {path} has no example"
        for example in bodies:
            reply = server.request(method, path.format(**places), json=example, headers={"Accept": "application/json"})
            assert reply.is_success, (method, path, reply.text)
            declared = operation["responses"][str(reply.status_code)]
            if reply.status_code == 204:
                continue
            media_type = reply.headers["content-type"].partition(";")[0]
            assert media_type in declared["content"], (method, path)
            if media_type == "application/json":
                typed = declared["content"][media_type]["schema"]
                assert typed, f"{method} {path} has no typed reply"
                jsonschema.validate(reply.json(), {**typed, "components": schema["components"]})


def test_a_refusal_has_its_declared_type(server):
    schema = server.get("/openapi.json")
    declared = schema["paths"]["/datasets/{name}"]["get"]["responses"]["4XX"]["content"]["application/json"]["schema"]
    reply = server.request("GET", "/datasets/absent")
    assert reply.status_code == 404
    jsonschema.validate(reply.json(), {**declared, "components": schema["components"]})

from transcript_admin.api import application


def test_no_field_of_a_request_states_a_default_for_a_generated_client_to_require():
    document = application(None).openapi()
    bodies = [
        operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].split("/")[-1]
        for path, methods in document["paths"].items()
        for operation in methods.values()
        if path.startswith("/api/") and "requestBody" in operation
    ]
    fields = [document["components"]["schemas"][name]["properties"] for name in bodies]
    assert fields and not [name for each in fields for name in each if "default" in each[name]]

FROM moriio-standin/python
COPY --from=moriio-proxy-test /usr/local/bin/moriio-proxy /usr/local/bin/
COPY vllm.py /usr/local/bin/vllm
ENTRYPOINT ["vllm", "serve", "mock"]

FROM python:3.13-slim
RUN pip install gunicorn rq
WORKDIR /app
COPY reports.py .
